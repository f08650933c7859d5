//! `space serve`, beside clients that mean it harm.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
    process::{Command, Stdio},
};

use crate::{SPACE, expect, space};

pub(crate) fn silent_strangers_keep_nobody_out(home: &Path) {
    let mut serve = Command::new("sh");
    serve.args([
        "-c",
        r#"ulimit -n 200; exec "$@""#,
        "sh",
        SPACE,
        "--backend",
        &crate::backend(),
        "--home",
    ]);
    serve.arg(home).args(["serve", "--listen", "127.0.0.1:0"]).stdout(Stdio::piped());
    let mut server = serve.spawn().unwrap();
    let mut url = String::new();
    BufReader::new(server.stdout.take().unwrap()).read_line(&mut url).unwrap();
    let address = url.trim().strip_prefix("http://").unwrap();
    let key = expect(&mut space(home, "key create --role viewer"), 0).0;

    let strangers: Vec<_> = (0..300).map(|_| TcpStream::connect(address).unwrap()).collect();
    expect(space(home, &format!("--url {url} ls")).env("SPACE_KEY", key.trim()), 0);
    let mut probe = TcpStream::connect(address).unwrap();
    let mut reply = String::new();
    probe.write_all(b"GET /healthz HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n").unwrap();
    probe.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 20"), "{reply}");
    drop(strangers);
    expect(&mut space(home, "shutdown"), 0);
    assert!(server.wait().unwrap().success());
}

pub(crate) fn a_log_that_cannot_be_written_ends_nothing(home: &Path) {
    std::os::unix::fs::symlink("/dev/full", home.join("runtime.log")).unwrap();
    let mut run = crate::run(home, "", "echo alive");
    assert_eq!(expect(run.env("SPACE_LOG", "debug"), 0).0, "alive\n");
}
