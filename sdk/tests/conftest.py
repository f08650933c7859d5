"""One home, whose runtime the installed wheel starts. `cargo xtask sdk` prepares what it needs."""

import json
import os
import signal
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from space_sandbox import MiB, Runtime

BIN = Path(sys.executable).parent
ROOT = f"tar:{os.environ['SPACE_TEST_ROOT']}"
ADD_USER = "echo user:x:1000:1000::/home/user:/bin/bash >> /etc/passwd; install -d -o 1000 -g 1000 /home/user"
BACKEND = os.environ.get("SPACE_TEST_BACKEND", "gvisor")
slow = pytest.mark.skipif("SPACE_TEST_SLOW" not in os.environ, reason="needs --slow")

# The frameworks under test would otherwise call their makers.
os.environ.update(HARBOR_TELEMETRY="off", LITELLM_LOCAL_MODEL_COST_MAP="True", LANGSMITH_TRACING="false")
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1")
for name in ["SPACE_URL", "SPACE_KEY", "SPACE_NAMESPACE", "SPACE_AGENT"]:
    os.environ.pop(name, None)


def python_with(directory, *packages):
    """The interpreter of a new environment, for a package that cannot share ours."""
    uv = os.environ["SPACE_TEST_UV"]
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, directory], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", directory, *packages], check=True)
    return directory / "bin/python"


def directly(variables):
    """The environment of a client that goes through no proxy."""
    return {name: it for name, it in os.environ.items() if not name.lower().endswith("_proxy")} | variables


def until(condition):
    while not (result := condition()):
        time.sleep(0.05)
    return result


class Echo(BaseHTTPRequestHandler):
    def answer(self):
        self.server.seen.append((self.command, self.headers["authorization"]))
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"hello")

    do_GET = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    authority = "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign"
    leaf = "-subj /CN=web -keyout web.key -out web.pem -CA ca.pem -CAkey ca.key"
    leaf += " -addext subjectAltName=DNS:api.example.test,DNS:*.e2b.test,IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for line in [authority, leaf]:
        subprocess.run(f"{new} {line}".split(), cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="session")
def web(certificates):
    """Stands for api.example.test, over HTTPS."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "web.pem", certificates / "web.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as web:
        web.socket = tls.wrap_socket(web.socket, server_side=True, do_handshake_on_connect=False)
        web.seen = []
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield web
        web.shutdown()


def configure(home, web, certificates):
    # The ceiling keeps a sandbox that may reach anything to the server above.
    (home / "config.toml").write_text(
        f"[upstream]\nextra_ca = {json.dumps(str(certificates / 'ca.pem'))}\n"
        f'[upstream.hosts]\n"api.example.test:443" = "127.0.0.1:{web.server_port}"\n'
        '[[ceiling.allow]]\nhost = "api.example.test"\nsecret = "TOKEN"\n'
    )


@contextmanager
def serving(home, certificates, address):
    command = [BIN / "space", "--home", home, "--backend", BACKEND, "serve", "--listen", address]
    command += ["--tls-cert", certificates / "web.pem", "--tls-key", certificates / "web.key"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGTERM)


@pytest.fixture(scope="session")
def server(tmp_path_factory, web, certificates):
    """Another home, which is served over HTTPS. This gives the variables of its clients, with an admin's key."""
    home = tmp_path_factory.mktemp("served")
    configure(home, web, certificates)
    with serving(home, certificates, "127.0.0.1:0") as url, Runtime(home=home) as admin:
        steps = [{"run": ADD_USER}]
        admin.templates.build("base", image=ROOT, steps=steps, resources={"memory": 256 * MiB})
        yield {
            "E2B_API_URL": url,
            "E2B_SANDBOX_URL": url,
            "E2B_API_KEY": admin.keys.create("admin")["secret"],
            "OPERATOR_KEY": admin.keys.create("operator")["secret"],
            "SSL_CERT_FILE": str(certificates / "ca.pem"),
            "NODE_EXTRA_CA_CERTS": str(certificates / "ca.pem"),
        }


@pytest.fixture(scope="session")
def runtime(tmp_path_factory, web, certificates):
    # It lies too deep for the address of a socket.
    home = tmp_path_factory.mktemp("home") / ("deep " * 25).strip()
    home.mkdir(0o700)
    configure(home, web, certificates)
    os.environ["SPACE_HOME"] = str(home)
    with Runtime(backend=BACKEND) as runtime:
        try:
            runtime.templates.build("base", image=ROOT, resources={"memory": 256 * MiB})
            yield runtime
        finally:
            runtime.shutdown()


@pytest.fixture
def sandbox(runtime):
    with runtime.sandboxes.create("base") as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def harness(runtime):
    """A template with the programs that other people's suites expect, whose user is not root."""
    steps = [{"run": "useradd --create-home agent"}, {"set": {"user": "agent", "workdir": "/home/agent"}}]
    image = f"tar:{os.environ['SPACE_TEST_HARNESS_ROOT']}"
    return runtime.templates.build("harness", image=image, steps=steps)["name"]
