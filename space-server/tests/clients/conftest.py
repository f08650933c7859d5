"""One `space serve`, for other people's clients to use. `cargo xtask test` prepares what it needs."""

import json
import os
import signal
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

SPACE = os.environ["SPACE_TEST_PROGRAM"]
BACKEND = os.environ.get("SPACE_TEST_BACKEND", "gvisor")


def until(condition):
    while not (result := condition()):
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, home):
        self.home, self.url = home, "http://127.0.0.1:0"

    def command(self, *words):
        return [SPACE, "--home", str(self.home), "--backend", BACKEND, *words]

    def start(self, *options):
        serve = self.command("serve", "--listen", self.url.removeprefix("http://"), *options)
        self.process = subprocess.Popen(serve, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:")

    def restart(self, *options):
        """Its sandboxes run on meanwhile."""
        self.process.send_signal(signal.SIGHUP)
        assert self.process.wait() == 0
        self.start(*options)

    def space(self, line, *words, **variables):
        command = self.command(*line.split(), *words)
        return subprocess.check_output(command, text=True, env=os.environ | variables).strip()

    def agent(self, name, ceiling):
        """Makes an agent, and gives its key."""
        (self.home / "ceiling.toml").write_text(ceiling)
        self.space("agent set", name, self.home / "ceiling.toml")
        return self.space("key create --role agent --for-agent", name)


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(dict(self.headers))
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"hello")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def web(tmp_path_factory):
    """Stands for a.example.test and b.example.test, over HTTPS."""
    directory = tmp_path_factory.mktemp("web")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for line in [
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        (
            "-subj /CN=web -keyout web.key -out web.pem -CA ca.pem -CAkey ca.key"
            " -addext subjectAltName=DNS:*.example.test -addext basicConstraints=CA:FALSE"
        ),
    ]:
        subprocess.run(f"{new} {line}".split(), cwd=directory, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(directory / "web.pem", directory / "web.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as web:
        web.socket = tls.wrap_socket(web.socket, server_side=True, do_handshake_on_connect=False)
        web.seen, web.authority = [], directory / "ca.pem"
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield web
        web.shutdown()


@pytest.fixture(scope="session", autouse=True)
def server(tmp_path_factory, web):
    server = Server(tmp_path_factory.mktemp("home"))
    routes = "".join(f'"{name}.example.test:443" = "127.0.0.1:{web.server_port}"\n' for name in "ab")
    # The ceiling keeps a sandbox that may reach anything to the server above.
    (server.home / "config.toml").write_text(
        f"[upstream]\nextra_ca = {json.dumps(str(web.authority))}\n[upstream.hosts]\n{routes}"
        '[[ceiling.allow]]\nhost = "a.example.test"\n[[ceiling.allow]]\nhost = "b.example.test"\n'
    )
    server.start()
    try:
        server.space("template build base --memory 256M --from", f"tar:{os.environ['SPACE_TEST_ROOT']}")
        server.space("template build code-interpreter-v1 --from base")
        os.environ.update(
            E2B_API_URL=server.url,
            E2B_SANDBOX_URL=server.url,
            E2B_API_KEY=server.space("key create --role operator"),
            SPACE_TEST_ADMIN_KEY=server.space("key create --role admin"),
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
        )
        yield server
    finally:
        server.space("shutdown")
        assert server.process.wait() == 0
