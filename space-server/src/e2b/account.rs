//! E2B's default account. Commands run as `user`, in its home, if the template has that account and names no other.

use std::path::{Path, PathBuf};

use space_sandbox::{Command, Files, Result, Sandbox, SandboxInfo, State};
use tokio::io::AsyncReadExt;

use super::terms::{E2bState, LABEL};

const USER: &str = "user";

/// A sandbox, as E2B's daemon shows it.
#[derive(Clone)]
pub(crate) struct Guest {
    pub(crate) sandbox: Sandbox,
    /// The working directory, if commands run as [`USER`].
    pub(super) home: Option<String>,
}

impl Guest {
    fn user(&self, named: Option<String>) -> Option<String> {
        named.or(self.home.as_ref().map(|_| USER.into()))
    }

    /// `~` is the working directory, which in E2B's own images is the home.
    pub(super) fn path(&self, path: &str) -> PathBuf {
        let relative = if path == "~" { "." } else { path.strip_prefix("~/").unwrap_or(path) };
        Path::new(self.home.as_deref().unwrap_or_default()).join(relative)
    }

    /// As in E2B, the default account may read and write anywhere. Its token could name root instead.
    pub(super) fn files(&self, named: Option<String>) -> Files {
        match self.user(named) {
            Some(user) if user == USER => self.sandbox.fs().user(user).privileged(),
            user => user.into_iter().fold(self.sandbox.fs(), Files::user),
        }
    }

    pub(super) fn command(&self, program: &str, named: Option<String>) -> Command {
        let mut command = self.sandbox.command(program);
        self.user(named).map(|user| command.user(user));
        self.home.as_ref().map(|home| command.current_dir(home));
        command
    }
}

/// The fields of each line of `/etc/passwd` or `/etc/group`. An image may have neither.
pub(super) async fn records(files: &Files, path: &str) -> Vec<Vec<String>> {
    let mut content = Vec::new();
    if let Ok(mut file) = files.open(path).range(..1 << 20).await {
        let _ = file.read_to_end(&mut content).await;
    }
    let text = String::from_utf8_lossy(&content);
    text.lines().map(|line| line.split(':').map(String::from).collect()).collect()
}

/// Decides it once for a new sandbox, so that an account which is made later changes nothing.
pub(super) async fn choose(sandbox: &Sandbox) -> Result<()> {
    let info @ SandboxInfo { state: State::Running, .. } = &sandbox.inspect().await? else {
        return Ok(());
    };
    let terms = E2bState::of(info).unwrap_or_default();
    if terms.home.is_some() || info.user.as_ref().is_some_and(|user| user != USER) {
        return Ok(());
    }
    let files = sandbox.fs().user("0");
    let accounts = records(&files, "/etc/passwd").await;
    let Some(home) = accounts.iter().find(|it| it[0] == USER).and_then(|it| it.get(5)) else {
        return Ok(());
    };
    let home = match &info.workdir {
        Some(workdir) => workdir,
        None if files.exists(home).await.unwrap_or(false) => home,
        None => "/",
    };
    sandbox.update().label(LABEL, E2bState { home: Some(home.into()), ..terms }.text()).await
}
