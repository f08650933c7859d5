"""The npm package, installed in a new directory."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from test_connections import DOCUMENT, NOT_FOR_AN_SDK

SDK = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def project(runtime, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "package.json").write_text('{"type": "module"}')
    install = ["npm", "install", "--silent", "--no-audit", os.environ["SPACE_TEST_NPM_PACKAGE"]]
    subprocess.run(install, cwd=project, check=True)
    sources = [SDK / "tests/typescript/sdk.test.ts", SDK.parent / "examples/agent_loop.ts"]
    tools = SDK / "typescript/node_modules"
    tsc = [tools / ".bin/tsc", "--strict", "--target", "es2022", "--lib", "es2023,esnext.disposable"]
    tsc += ["--module", "nodenext", "--typeRoots", tools / "@types", "--types", "node"]
    subprocess.run([*tsc, *(shutil.copy(it, project) for it in sources)], cwd=project, check=True)
    return project


def node(project, *arguments, **options):
    # Only the package has a `space`.
    path = {"PATH": str(Path(shutil.which("node")).parent), "API_TOKEN": "the real value"}
    return subprocess.run(["node", *arguments], cwd=project, env=os.environ | path, check=True, **options)


def test_its_own_tests(project, server, monkeypatch):
    for name in ["E2B_API_URL", "OPERATOR_KEY", "NODE_EXTRA_CA_CERTS"]:
        monkeypatch.setenv(name, server[name])
    node(project, "sdk.test.js")


@pytest.mark.parametrize(("answer", "last"), [("y", "DELETE"), ("n", "GET")])
def test_the_agent_loop_has_a_secret_and_an_approval(project, web, answer, last):
    ran = node(
        project,
        "agent_loop.js",
        "api.example.test",
        "base",
        input=f"{answer}\n",
        text=True,
        stdout=subprocess.PIPE,
    )
    assert 'Allow DELETE "/records/hello"' in ran.stdout and "the real value" not in ran.stdout
    assert web.seen[-1] == (last, "Bearer the real value")


def test_no_operation_is_missing():
    source = "".join(it.read_text() for it in SDK.glob("typescript/src/*.ts"))
    used = set(re.findall(r'(?:call|report|chunks|results|encode)\(\s*"(\w+)"', source))
    operations = {it["operationId"] for of in DOCUMENT["paths"].values() for it in of.values()}
    assert operations - used == NOT_FOR_AN_SDK
