//! A template in which Chromium is running.

use space_core::{Result, Size};
use space_protocol::trust;

use crate::{BuildTemplate, DevTools, Sandbox};

const PORT: u16 = 9222;

const INSTALL: &str = "command -v chromium && command -v certutil && command -v curl || {
    apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        chromium libnss3-tools curl fonts-liberation && rm -rf /var/lib/apt/lists/*; }";

/// Chromium trusts only its own store, to which `certutil` adds one certificate at a time.
const TRUST: &str = r#"set -e; store=$HOME/.pki/nssdb; rm -rf "$store"; mkdir -p "$store"; cd "$store"
certutil -d sql:. -N --empty-password
grep -v '^#' "$own" | csplit --quiet --elide-empty-files --prefix=authority - /BEGIN/ '{*}'
for name in authority*; do certutil -d sql:. -A -t C,, -n "$name" -i "$name"; done"#;

/// The VM is its sandbox. A lock from another host name would keep it from starting after a stop.
const START: &str = r#"rm -f "$HOME"/.browser/Singleton*
exec chromium --headless=new --no-sandbox --disable-gpu --disable-dev-shm-usage --disable-quic \
    --no-first-run --disable-background-networking --disable-component-update --disable-sync \
    --password-store=basic --user-data-dir="$HOME/.browser" about:blank"#;

impl BuildTemplate {
    /// Has headless Chromium running in each sandbox, for [`Sandbox::browser`], and sets the memory to
    /// 1 GiB. It takes the place of the start command and the readiness check.
    ///
    /// An image that lacks `chromium`, `certutil` or `curl` gets them with Debian's `apt`, which the
    /// build's policy must [allow](crate::Policy::package_managers).
    pub fn browser(self) -> Self {
        self.run(INSTALL)
            .start(format!("own={}; {TRUST}\n{START} --remote-debugging-port={PORT}", trust::OWN))
            .ready(format!(
                "curl --silent --fail http://127.0.0.1:{PORT}/json/list | grep -q blank"
            ))
            .memory(Size::gib(1))
    }
}

impl Sandbox {
    /// Offers the DevTools endpoint of a [browser template](BuildTemplate::browser) on the host's
    /// loopback. Give its [`url`](DevTools::url) to Playwright's `connect_over_cdp`.
    pub async fn browser(&self) -> Result<DevTools> {
        let absent = |error: crate::Error| error.with_remedy("build its template with `browser`");
        self.connect(PORT).await.map_err(absent)?;
        DevTools::open(self.clone(), PORT).await
    }
}
