//! Puts the gateway's certificate where programs look for authorities.
//!
//! These are files on the disk and not mounts, because `update-ca-certificates` replaces them.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Mutex, PoisonError},
};

use space_protocol::{
    message::Trust,
    trust::{BUNDLE, OWN},
};

const BEGIN: &str = "# Authorities of the sandbox's gateway\n";
const END: &str = "# End of the gateway's authorities\n";
/// Where other distributions have their bundles.
const OTHERS: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
/// What `update-ca-trust` reads, as `update-ca-certificates` reads [`OWN`].
const ANCHORS: &str = "/etc/pki/ca-trust/source/anchors";

/// A bundle, without what an earlier boot added.
fn read(path: &str) -> Option<String> {
    let text = Path::new(path).is_file().then(|| fs::read(path).ok())?;
    let mut text = String::from_utf8_lossy(&text?).into_owned();
    while let Some(((before, _), (_, after))) =
        text.split_once(BEGIN).and_then(|it| Some((it, it.1.split_once(END)?)))
    {
        text = format!("{before}{after}");
    }
    Some(text.trim_end().to_owned()).filter(|text| !text.is_empty())
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = path.canonicalize().unwrap_or(path.into());
    if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    let directory = path.parent().unwrap_or(&path);
    fs::create_dir_all(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
    Ok(draft.persist(path).map(drop)?)
}

/// What has been installed. A restore that brings nothing new therefore touches no disk.
#[derive(Default)]
pub(crate) struct Trusted(Mutex<String>);

impl Trusted {
    /// A machine whose disk is full must still start.
    pub(crate) fn update(&self, trust: Trust) {
        let mut installed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match (*installed != trust.own).then(|| install(&trust)) {
            Some(Err(error)) => {
                eprintln!("space-guestd: cannot install the gateway's certificate: {error}")
            }
            _ => *installed = trust.own,
        }
    }
}

fn install(trust: &Trust) -> io::Result<()> {
    let own = format!("{BEGIN}{}{END}", trust.own);
    let others: Vec<_> = OTHERS.into_iter().filter_map(|path| Some((path, read(path)?))).collect();
    // Programs are pointed to this bundle, so it must have the public authorities too.
    let main = read(BUNDLE).or(others.first().map(|(_, text)| text.clone()));
    for (path, text) in
        others.into_iter().chain([(BUNDLE, main.unwrap_or_else(|| trust.public.trim_end().into()))])
    {
        replace(path.as_ref(), &format!("{text}\n{own}"))?;
    }
    if Path::new(ANCHORS).is_dir() {
        replace(&Path::new(ANCHORS).join("space-gateway.crt"), &own)?;
    }
    replace(OWN.as_ref(), &own)
}
