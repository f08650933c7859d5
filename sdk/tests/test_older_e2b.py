"""The first 2.x SDKs of E2B, and one from between. The server's own tests have the latest."""

import subprocess
from pathlib import Path

import pytest
from conftest import directly, python_with

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def variables(server):
    own = {name: it for name, it in server.items() if not name.endswith("_URL")}
    return directly(own | {"E2B_DOMAIN": server["E2B_API_URL"].replace("https://127.0.0.1", "e2b.test")})


@pytest.mark.parametrize("version", ["2.0.0", "2.31.0"])
def test_python(variables, tmp_path, version):
    subprocess.run(
        [python_with(tmp_path, f"e2b=={version}"), SCRIPTS / "older_e2b.py"], env=variables, check=True
    )


@pytest.mark.parametrize("version", ["2.0.1", "2.19.0"])
def test_javascript(variables, tmp_path, version):
    subprocess.run(
        ["npm", "install", "--silent", "--no-audit", "--prefix", tmp_path, f"e2b@{version}"], check=True
    )
    modules = {"NODE_PATH": str(tmp_path / "node_modules")}
    subprocess.run(["node", SCRIPTS / "older_e2b.cjs"], env=variables | modules, check=True)
