//! Detects files that are obviously credentials.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

/// A file that is larger is not a key, though it may have one.
const MAX_KEY_FILE: u64 = 64 << 10;
/// How much Base64 must follow the header of a key. Code that only names the header has less.
const MIN_KEY_LEN: usize = 40;
/// The tag of the sequence that a key in DER is.
const DER: &[u8] = &[0x30];

const NAMES: [&str; 18] = [
    ".vault-token",
    "gcloud/access_tokens.db",
    "gcloud/credentials.db",
    "gh/hosts.yml",
    "git/credentials",
    "kubeconfig",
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
/// What editors and people put at the end of the name of a copy.
const COPIES: [&str; 8] = ["#", "~", ".bak", ".backup", ".old", ".orig", ".save", ".swp"];

/// The name of the file that this is a copy of, or else the name itself.
fn original(name: &str) -> &str {
    let name = name.strip_prefix('.').filter(|it| it.ends_with(".swp")).unwrap_or(name);
    let stem = COPIES.iter().find_map(|end| name.strip_suffix(end));
    stem.map_or(name, |stem| stem.trim_start_matches('#'))
}

/// Whether the file at `path`, which is below `root`, is a credential. This blocks.
pub(super) fn is_credential(root: &Path, path: &Path) -> bool {
    let path = root.join(path);
    let lowercase = PathBuf::from(path.to_string_lossy().to_lowercase());
    let name = lowercase.file_name().unwrap_or_default().to_string_lossy();
    let name = original(&name);
    let lowercase = lowercase.with_file_name(name);
    let extension = lowercase.extension().unwrap_or_default();
    let is_named = NAMES.iter().any(|it| lowercase.ends_with(it))
        || EXTENSIONS.iter().any(|it| extension == *it)
        || name.starts_with(".env") && SAMPLES.iter().all(|it| extension != *it);
    is_named
        || small_file(&path).is_some_and(|content| {
            let text = String::from_utf8_lossy(&content);
            has_private_key(&text)
                || extension == "key" && content.starts_with(DER)
                || matches!(name, ".npmrc" | ".yarnrc.yml") && has_registry_login(&text)
                || matches!(name, "config" | ".gitconfig") && has_git_login(&text)
        })
}

fn small_file(path: &Path) -> Option<Vec<u8>> {
    path.symlink_metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_KEY_FILE)?;
    let mut content = Vec::new();
    File::open(path).ok()?.take(MAX_KEY_FILE).read_to_end(&mut content).ok()?;
    Some(content)
}

/// In PEM or PGP's armour, also as a string in JSON.
fn has_private_key(text: &str) -> bool {
    let is_base64 = |it: char| it.is_ascii_alphanumeric() || "+/".contains(it);
    text.split("-----BEGIN ").skip(1).filter_map(|it| it.split_once("-----")).any(|(kind, rest)| {
        let body = rest.split("-----").next().unwrap_or_default();
        kind.contains("PRIVATE KEY")
            && body.split(|it| !is_base64(it)).any(|run| run.len() >= MIN_KEY_LEN)
    })
}

/// Whether an npm or Yarn config has a literal credential. A `${VARIABLE}` reference does not count.
fn has_registry_login(text: &str) -> bool {
    let is_login = |line: &str| {
        ["_auth", "_password", "npmAuth"].iter().any(|it| line.contains(it)) && !line.contains("${")
    };
    text.lines().any(is_login)
}

/// In the URL of a remote, or in a header that Git sends.
fn has_git_login(text: &str) -> bool {
    let is_login = |line: &str| {
        let server = line.split_once("http").and_then(|(_, it)| it.split_once("://"));
        let server = server.and_then(|(_, it)| it.split('/').next());
        server.is_some_and(|it| it.contains('@')) || line.contains("authorization:")
    };
    text.to_lowercase().lines().any(is_login)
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
            ("#.env#", "A=1".into(), true),
            ("..env.swp", "A=1".into(), true),
            ("prod.env.bak", "A=1".into(), true),
            (".netrc~", String::new(), true),
            (".config/git/credentials", String::new(), true),
            ("server.key", "0\u{2}\u{1}".into(), true),
            (".yarnrc.yml", "npmAuthToken: abc".into(), true),
            ("mirror.git/config", "url = https://me:abc@git.example.test/a".into(), true),
            (".gitconfig", "extraHeader = Authorization: Basic YTpi".into(), true),
            ("other.git/config", "url = https://git.example.test/a@b".into(), false),
            ("notes.bak", "A=1".into(), false),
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
