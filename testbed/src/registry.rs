//! The reference OCI registry, with a token server, behind a proxy that records requests and can fail.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use anyhow::Result;
use tempfile::TempDir;

use crate::service::{Service, ports, run};

/// Prints a signed token that lets its bearer pull and push `app` and `hub/app`.
const SIGN: &str = r#"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem
    url() { basenc --base64url -w0 | tr -d =; }
    access() { printf '{"type":"repository","name":"%s","actions":["pull","push"]}' "$1"; }
    head=$(printf '{"typ":"JWT","alg":"RS256","x5c":["%s"]}' "$(openssl x509 -in cert.pem -outform DER | base64 -w0)" | url)
    body=$(printf '{"iss":"test","aud":"test","exp":%s,"access":[%s,%s]}' $(($(date +%s) + 86400)) "$(access app)" "$(access hub/app)" | url)
    printf %s "$head.$body.$(printf %s "$head.$body" | openssl dgst -sha256 -sign key.pem | url)""#;

/// What the proxy or the token server does in place of a proper answer.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Answers with this status, and no more.
    Status(u16),
    /// Hangs up after this many bytes of the answer.
    CutAfter(u64),
    /// Sends the client on, with a 307, to the path `/moved` on this port of loopback.
    Redirect(u16),
    /// Refuses a request that has an `Authorization` header with a 403, and quotes that as the reason.
    QuoteLogin,
}

type Faults = Box<dyn FnMut(&str) -> Option<Fault> + Send>;

#[derive(Default)]
struct Script {
    requests: Vec<String>,
    faults: Option<Faults>,
}

/// `docker-registry`. Its token server takes [`Registry::LOGIN`] and [`Registry::IDENTITY_TOKEN`].
pub struct Registry {
    /// Its process.
    pub service: Service,
    /// The proxy's `HOST:PORT`.
    pub address: String,
    direct: String,
    script: Arc<Mutex<Script>>,
    _directory: TempDir,
}

impl Registry {
    /// `user:password` in Base64.
    pub const LOGIN: &str = "dXNlcjpwYXNzd29yZA==";
    /// A refresh token.
    pub const IDENTITY_TOKEN: &str = "refresh-me";

    /// Starts it empty. A public one gives a token to anyone.
    pub fn start(is_public: bool) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let [port] = ports();
        let direct = format!("127.0.0.1:{port}");
        let script = Arc::default();
        let token = run(Command::new("sh").current_dir(&directory).args(["-ec", SIGN]))?;
        let realm = serve(&script, move |request, client, _| {
            let has_field = |field: &str| request.split(['\n', '&']).any(|it| it == field);
            let refreshes = request.starts_with("POST")
                && has_field(&format!("refresh_token={}", Self::IDENTITY_TOKEN))
                && ["grant_type=refresh_token", "service=test"].into_iter().all(has_field);
            match (refreshes, is_public || request.contains(Self::LOGIN)) {
                (true, _) => reply(client, 200, &format!(r#"{{"access_token":"{token}"}}"#)),
                (_, true) => reply(client, 200, &format!(r#"{{"token":"{token}"}}"#)),
                _ => reply(client, if request.starts_with("POST") { 400 } else { 401 }, ""),
            }
        })?;
        let upstream = direct.clone();
        let address = serve(&script, move |request, mut client, limit| {
            let mut server = TcpStream::connect(&upstream)?;
            server
                .write_all(request.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes())?;
            io::copy(&mut server.take(limit), &mut client).map(drop)
        })?;
        let config = format!(
            "{{version: 0.1, storage: {{filesystem: {{rootdirectory: data}}}}, http: {{addr: '{direct}'}},
              auth: {{token: {{realm: 'http://{realm}/token', service: test, issuer: test, rootcertbundle: cert.pem}}}}}}"
        );
        fs::write(directory.path().join("config.yml"), config)?;
        let mut command = Command::new("docker-registry");
        command.current_dir(&directory).args(["serve", "config.yml"]);
        let mut service = Service::start(command, directory.path().join("log"))?;
        service.until(|| Ok(TcpStream::connect(&direct)?))?;
        Ok(Self { service, address, direct, script, _directory: directory })
    }

    /// Copies `source`, as skopeo writes one, to `NAME:TAG`.
    pub fn push(&self, source: &str, name: &str) -> Result<()> {
        let options = "copy -q --all --dest-tls-verify=false --dest-creds user:password";
        let destination = format!("docker://{}/{name}", self.direct);
        run(Command::new("skopeo").args(options.split(' ')).args([source, &destination]))?;
        self.take_requests();
        Ok(())
    }

    /// The method and target of each request to the proxy or the token server since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.script).requests)
    }

    /// From now on, `faults` is shown the method and target of each request.
    pub fn fail(&self, faults: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        lock(&self.script).faults = Some(Box::new(faults));
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registry").field("address", &self.address).finish_non_exhaustive()
    }
}

fn lock(script: &Mutex<Script>) -> std::sync::MutexGuard<'_, Script> {
    script.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Takes one request on each connection. `answer` gets its text, and the most that it may send.
fn serve(
    script: &Arc<Mutex<Script>>,
    answer: impl Fn(&str, &TcpStream, u64) -> io::Result<()> + Clone + Send + 'static,
) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let script = script.clone();
    let address = listener.local_addr()?.to_string();
    let handle = move |client: TcpStream| {
        let request = read_request(&client)?;
        let line = request.split(" HTTP/").next().unwrap_or_default();
        let mut script = lock(&script);
        script.requests.push(line.into());
        let fault = script.faults.as_mut().and_then(|faults| faults(line));
        drop(script);
        match fault {
            Some(Fault::Status(status)) => reply(&client, status, ""),
            Some(Fault::QuoteLogin) => {
                let is_login = |it: &&str| it.to_ascii_lowercase().starts_with("authorization:");
                let Some(login) = request.lines().find(is_login) else {
                    return answer(&request, &client, u64::MAX);
                };
                reply(&client, 403, &format!(r#"{{"errors": [{{"message": "got {login}"}}]}}"#))
            }
            Some(Fault::Redirect(port)) => {
                let to = format!("location: http://127.0.0.1:{port}/moved");
                write!(
                    &client,
                    "HTTP/1.1 307 \r\n{to}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                )
            }
            Some(Fault::CutAfter(limit)) => answer(&request, &client, limit),
            None => answer(&request, &client, u64::MAX),
        }
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(client));
        }
    });
    Ok(address)
}

fn read_request(client: &TcpStream) -> io::Result<String> {
    let mut input = BufReader::new(client);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") && input.read_line(&mut request)? > 0 {}
    let length = request.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
    input.take(length.unwrap_or(0)).read_to_string(&mut request)?;
    Ok(request)
}

fn reply(mut client: &TcpStream, status: u16, body: &str) -> io::Result<()> {
    let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}", body.len());
    client.write_all(format!("{head}\r\n\r\n{body}").as_bytes())
}
