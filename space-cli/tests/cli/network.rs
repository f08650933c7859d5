//! Policies, secrets, approvals and the audit log, from the command line.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::Stdio,
};

use rustix::pty;
use space_origin::Origin;

use crate::{expect, json, small_root, space};

pub(crate) fn a_policy_a_secret_and_approvals_work_from_a_shell(home: &Path) {
    let tokio = tokio::runtime::Runtime::new().unwrap();
    let origin = tokio.block_on(Origin::start("from the shell")).unwrap();
    let file = home.join("policy.toml");
    let host = "host = \"api.example.test\"";
    fs::write(
        home.join("config.toml"),
        format!("[upstream]\nhosts = {{ \"api.example.test:80\" = \"{}\" }}", origin.http),
    )
    .unwrap();
    fs::write(&file, format!("[[ask]]\n{host}\nsecret = \"TOKEN\"\nplain_http = true\n")).unwrap();
    assert!(expect(space(home, "policy check").arg(&file), 0).0.contains("valid"));
    assert!(!home.join("state.sqlite").exists());

    let mut create = space(
        home,
        "create --name a --memory 128M --allow b.test:22 --preset read-only --secret TOKEN@api.example.test",
    );
    assert!(
        expect(create.arg(small_root()).env_remove("TOKEN"), 125).1.contains("exports no variable")
    );
    expect(create.env("TOKEN", "from the shell"), 0);
    let runtime = crate::status(&json(&mut space(home, "ls --json"), 0)[0]["vmm_pid"], 3).unwrap();
    let environment = fs::read_to_string(format!("/proc/{runtime}/environ")).unwrap();
    assert!(environment.contains("PATH=") && !environment.contains("from the shell"));
    let shown = expect(&mut space(home, "policy show a"), 0).0;
    assert!(
        shown.contains("ports = [22]")
            && shown.contains("read-only")
            && shown.contains("\"TOKEN\""),
        "{shown}"
    );
    expect(space(home, "policy set a").arg(&file), 0);
    fs::write(&file, format!("[[allow]]\n{host}\nmethod = [\"GET\"]\n")).unwrap();
    assert!(
        expect(space(home, "policy set a").arg(&file), 125)
            .1
            .contains("policy.toml: line 3: unknown field `method`")
    );

    let call = || {
        let line = r#"wget -qO- --header "Authorization: Bearer $TOKEN" http://api.example.test/private/sink"#;
        space(home, "exec a -- sh -c")
            .arg(line)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut waiting = call();
    let id = loop {
        if let Some(id) = json(&mut space(home, "approvals --json"), 0)[0]["id"].as_str() {
            break id.to_owned();
        }
    };
    assert!(
        expect(&mut space(home, "approvals"), 0)
            .0
            .contains("GET http://api.example.test/private/sink")
    );
    expect(&mut space(home, &format!("approvals deny {id}")), 0);
    assert!(!waiting.wait().unwrap().success());
    assert!(
        expect(&mut space(home, &format!("approvals approve {id} --always")), 125)
            .1
            .contains("not waiting")
    );

    let flags = pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC;
    let master = fs::File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&master).unwrap();
    let terminal = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    let mut attendant = space(home, "approvals")
        .stdin(terminal())
        .stdout(terminal())
        .stderr(terminal())
        .spawn()
        .unwrap();
    let mut waiting = call();
    assert!(BufReader::new(&master).lines().any(|line| line.unwrap().starts_with("a wants: GET")));
    (&master).write_all(b"always\n\x04").unwrap();
    assert!(waiting.wait().unwrap().success() && attendant.wait().unwrap().success());

    // The approval outlasts the runtime, and the value does not.
    expect(&mut space(home, "shutdown"), 0);
    assert!(!call().wait().unwrap().success());
    expect(space(home, "secret set a TOKEN").env("TOKEN", "from the shell"), 0);
    assert!(call().wait().unwrap().success());
    expect(&mut space(home, "secret revoke a TOKEN"), 0);
    assert!(!call().wait().unwrap().success());
    let audit = expect(&mut space(home, "audit a"), 0).0;
    let words =
        ["WHY", "approval was denied", "approved", "has no value", "approved", "has been revoked"];
    assert!(
        audit.lines().count() == 6
            && audit.lines().zip(words).all(|(line, words)| line.contains(words)),
        "{audit}"
    );
}
