//! Tells the files that are plainly credentials.

use std::{fs::File, io::Read, path::Path};

/// A file that is larger is not a key, though it may have one.
const MAX_KEY_FILE: u64 = 64 << 10;
/// How much Base64 must follow the header of a key. Code that only names the header has less.
const LEAST_KEY: usize = 40;

const NAMES: [&str; 12] = [
    ".aws/credentials",
    ".docker/config.json",
    ".git-credentials",
    ".kube/config",
    ".netrc",
    ".pgpass",
    ".pypirc",
    "application_default_credentials.json",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
];
const EXTENSIONS: [&str; 6] = ["env", "jks", "keystore", "p12", "pfx", "ppk"];
/// The last part of the name of a `.env` file that shows which variables there are.
const SAMPLES: [&str; 4] = ["dist", "example", "sample", "template"];

/// Whether the file at `path`, which is below `root`, is a credential. This blocks.
pub(super) fn is_credential(root: &Path, path: &Path) -> bool {
    let lowercase = path.to_string_lossy().to_lowercase();
    let lowercase = Path::new(&lowercase);
    let name = lowercase.file_name().unwrap_or_default().to_string_lossy();
    let extension = lowercase.extension().unwrap_or_default();
    let is_named = NAMES.iter().any(|it| lowercase.ends_with(it))
        || EXTENSIONS.iter().any(|it| extension == *it)
        || name.starts_with(".env") && SAMPLES.iter().all(|it| extension != *it);
    is_named
        || small_text(&root.join(path)).is_some_and(|text| {
            has_private_key(&text) || name == ".npmrc" && has_registry_login(&text)
        })
}

fn small_text(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_KEY_FILE)?;
    let mut content = Vec::new();
    File::open(path).ok()?.take(MAX_KEY_FILE).read_to_end(&mut content).ok()?;
    Some(String::from_utf8_lossy(&content).into())
}

/// In PEM or PGP's armour, also as a string in JSON.
fn has_private_key(text: &str) -> bool {
    let is_base64 = |it: char| it.is_ascii_alphanumeric() || "+/".contains(it);
    text.split("-----BEGIN ").skip(1).filter_map(|it| it.split_once("-----")).any(|(kind, rest)| {
        let body = rest.split("-----").next().unwrap_or_default();
        kind.contains("PRIVATE KEY")
            && body.split(|it| !is_base64(it)).any(|run| run.len() >= LEAST_KEY)
    })
}

/// A login that comes from a variable is none.
fn has_registry_login(text: &str) -> bool {
    text.lines().filter_map(|line| line.split_once('=')).any(|(name, value)| {
        (name.contains("_auth") || name.contains("_password")) && !value.contains("${")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_known_by_its_name_or_its_content() {
        let body = "MIIEvQ".repeat(10);
        let key = format!("-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n");
        let cases = [
            (".env", "A=1".into(), true),
            ("app/.ENV.local", "A=1".into(), true),
            (".envrc", "export A=1".into(), true),
            ("prod.env", "A=1".into(), true),
            ("home/.aws/credentials", String::new(), true),
            ("deploy", key.clone(), true),
            ("windows.pem", format!("\u{feff}{}", key.replace('\n', "\r\n")), true),
            ("account.json", format!("{{\"private_key\": {key:?}}}"), true),
            (".npmrc", "//registry.example.test/:_authToken=abc".into(), true),
            ("a/.npmrc", "//registry.example.test/:_authToken=${TOKEN}".into(), false),
            (".env.example", "A=".into(), false),
            ("id_rsa.pub", format!("ssh-rsa {body}"), false),
            ("certificate.pem", key.replace("PRIVATE KEY", "CERTIFICATE"), false),
            ("parse.py", "line == '-----BEGIN PRIVATE KEY-----'".into(), false),
            ("environment.py", "A = 1".into(), false),
        ];
        let root = tempfile::tempdir().unwrap();
        for (name, content, expected) in cases {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.with_file_name("")).unwrap();
            std::fs::write(path, content).unwrap();
            assert_eq!(is_credential(root.path(), name.as_ref()), expected, "{name}");
        }
    }
}
