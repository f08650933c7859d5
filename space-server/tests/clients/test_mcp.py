"""The official MCP client, over both transports."""

import asyncio
import functools
import json
import os
import re
import signal

import httpx
import httpx2
import jsonschema
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

CEILING = """
workspaces = ["shop"]
notebooks = ["team"]
[[network.ask]]
host = "a.example.test"
"""


@pytest.fixture(scope="module")
def key(server):
    server.space("workspace create shop")
    return server.agent("model", CEILING)


def over_stdio(server, *options):
    command, *arguments = server.command("mcp", *options)
    return StdioServerParameters(command=command, args=arguments, env=dict(os.environ))


def over_http(server, key):
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=300)
    return streamable_http_client(f"{server.url}/mcp", http_client=http)


def session(transport, use):
    async def run():
        async with Client(transport) as client:

            async def call(tool, fails=False, **arguments):
                result = await client.call_tool(tool, arguments)
                assert result.is_error == fails, result
                return result.content[0].text

            await use(client, call)

    asyncio.run(run())


@pytest.mark.parametrize("name", ["stdio", "http"])
def test_each_tool(server, key, name):
    async def use(client, call):
        async def on(tool, **arguments):
            return await call(tool, **{"sandbox": name} | arguments)

        assert "base" in await call("list_sandboxes")
        await call("create_sandbox", template="base", name=name, workspace="shop")
        await on("write_file", path=name, content="é" * 10_000)
        assert f"{name} (20000 bytes)" in await on("list_files", path=".")
        assert "offset=16384" in await on("read_file", path=name)
        assert await on("read_file", path=name, offset=16384) == "é" * 1808
        ran = await on("run_command", command="seq 100000; echo bad >&2; exit 2")
        assert len(ran) < 17_000 and re.search(
            r"status: 2\n<stdout>\n1\n.*left out.*\n100000\n.*bad", ran, re.DOTALL
        )
        assert "raise `timeout`" in await on("run_command", command="sleep 600", timeout=1)
        assert "No such file" in await on("read_file", path="missing", fails=True)

        saved = await on("checkpoint", label="before")
        await on("run_command", command=f"rm {name}")
        assert saved.startswith("cp-") and saved in await on("list_checkpoints")
        await on("fork", name="other")
        assert "No such file" in await on("read_file", sandbox="other", path=name, fails=True)
        assert re.search(f"to {saved}.*with its processes.*To undo", await on("rewind", checkpoint=saved))
        assert "landed" in await on("submit", message="Add a file")
        await on("write_file", sandbox="other", path=name, content="different")
        assert "call `sync`" in await on("submit", sandbox="other", message="Clash", fails=True)
        assert name in await on("sync", sandbox="other")

        await call("remember", notebook="team", key=name, text=f"The carrier of {name} needs a week.")
        assert f"of {name} needs" in await call("recall", query="carriers")
        for sandbox in [name, "other"]:
            await call("remove_sandbox", sandbox=sandbox)
        assert "list_sandboxes" in await on("run_command", command="true", fails=True)

    session(over_stdio(server, "--agent", "model") if name == "stdio" else over_http(server, key), use)


def test_a_client_that_knows_only_the_schemas_calls_every_tool(server, key):
    async def use(client, call):
        # What a model would know from the descriptions, and from earlier results.
        known = {"template": "base", "workspace": "shop", "notebook": "team", "command": "true", "cwd": "/"}
        known |= {"sandbox": "listed", "path": "/etc/passwd", "offset": 0, "port": 8000, "method": "GET"}
        special = {
            "write_file": {"path": "/tmp/new"},
            "list_files": {"path": "/"},
            "edit_file": {"old_text": "games"},
            "start_process": {"command": "exec python3 -m http.server 8000"},
        }
        by_type = {"string": "words", "integer": 1, "array": ["word"], "boolean": True}
        first, last = ["create_sandbox", "start_process", "checkpoint"], ["stop_process", "remove_sandbox"]
        order = {name: at for at, name in enumerate([*first, None, *last])}
        tools = sorted((await client.list_tools()).tools, key=lambda it: order.get(it.name, order[None]))
        assert len(tools) == 24
        for tool in tools:
            schema = tool.input_schema
            own = known | {"name": "listed" if tool.name == "create_sandbox" else "listed-fork"}
            own |= special.get(tool.name, {})
            arguments = {}
            for name, about in schema.get("properties", {}).items():
                assert about["description"], (tool.name, name)
                kind = about["type"] if isinstance(about["type"], str) else about["type"][0]
                arguments[name] = own.get(name, by_type[kind])
            assert arguments or tool.name == "list_sandboxes"
            jsonschema.validate(arguments, schema)
            said = await call(tool.name, **arguments)
            if tool.name == "checkpoint":
                known["checkpoint"] = said
            if tool.name == "start_process":
                known["process"] = int(said.split()[1])
                while "\n8000" not in await call("list_processes", sandbox="listed"):
                    pass
            for name in schema.get("required", []):
                fewer = {other: value for other, value in arguments.items() if other != name}
                assert name in await call(tool.name, fails=True, **fewer)
        await call("remove_sandbox", sandbox="listed-fork")

    session(over_http(server, key), use)


def test_a_coding_agent_edits_searches_and_compares(server, key):
    async def use(client, call):
        on = functools.partial(call, sandbox="coding")
        await call("create_sandbox", template="base", name="coding")
        await on("write_file", path="/app/a.py", content="one = 1\r\ntwo = 1\r\nthree = 3\r\n")
        before = await on("checkpoint")
        edit = functools.partial(on, "edit_file", path="/app/a.py")
        assert "2 times" in await edit(old_text="= 1", new_text="= 0", fails=True)
        assert "does not have" in await edit(old_text="four", new_text="", fails=True)
        await asyncio.gather(
            edit(old_text="two = 1\nthree", new_text="two = 2\nthree"), edit(old_text="one", new_text="first")
        )
        assert await on("read_file", path="/app/a.py", line_count=2) == "first = 1\r\ntwo = 2\r\n"
        assert await on("read_file", path="/app/a.py", start_line=3) == "three = 3\r\n"
        assert (
            await on("search_files", pattern="t(wo|en) ", path="/app", glob="*.py")
            == "/app/a.py:2:two = 2\r\n"
        )
        for glob in ["**/*.py", "app/*.py", "*.{py,ts}"]:
            assert "two = 2" in await on("search_files", pattern="two", path="/app", glob=glob)
        assert await on("search_files", pattern="$(echo two)", path="/app") == "(none)"
        assert "-two = 1\r\n+first = 1\r\n+two = 2" in await on(
            "diff_file", path="/app/a.py", checkpoint=before
        )

        assert "bash" in await on(
            "run_command", command=r"[[ a ]] && printf '\x89PNG\0' > /a.png; echo $BASH"
        )
        (image,) = (await client.call_tool("read_file", {"sandbox": "coding", "path": "/a.png"})).content
        assert (image.mime_type, image.data) == ("image/png", "iVBORwA=")
        assert "is not text" in await on("read_file", path="/bin/sh", fails=True)

        process = int((await on("start_process", command="read word; echo $word >&2; exit 4")).split()[1])
        assert f"{process}: read word" in await on("list_processes")
        await on("send_input", process=process, text="typed\n")
        assert re.match(r"typed\n.*ended.*4", await on("read_output", process=process, wait=600), re.DOTALL)
        assert "list_processes" in await on("request_port", port=9, fails=True)
        await on("remove_sandbox")

    session(over_http(server, key), use)


def test_a_model_starts_from_the_default_image(server):
    async def use(_, call):
        assert "\ndefault\n" in await call("list_sandboxes")
        await call("create_sandbox", name="first")
        # This image has no bash.
        assert "[]" in await call("run_command", sandbox="first", command="echo [$BASH]")
        assert "space " not in await call("create_sandbox", template="missing", name="other", fails=True)
        await call("remove_sandbox", sandbox="first")

    session(over_stdio(server, "--image", f"tar:{os.environ['SPACE_TEST_SMALL_ROOT']}"), use)


def test_a_model_is_told_of_a_restart(server, key):
    async def use(client, call):
        await call("create_sandbox", template="base", name="crashed")
        await call("run_command", sandbox="crashed", command="echo kept > /a; sync")

        def vmm():
            return json.loads(server.space("inspect crashed --json"))["vmm_pid"]

        os.kill(killed := vmm(), signal.SIGKILL)
        while vmm() == killed:
            pass
        for expected in [["kept", "its VM died"], ["kept"]]:
            result = await client.call_tool("read_file", {"sandbox": "crashed", "path": "/a"})
            assert all(part in it.text for part, it in zip(expected, result.content, strict=True))
        await call("remove_sandbox", sandbox="crashed")

    session(over_http(server, key), use)


def test_a_model_has_no_way_to_more_than_it_was_given(server):
    server.space("create base --name operators --allow b.example.test")

    async def use(client, call):
        tools = (await client.list_tools()).tools
        words = " ".join(
            word for tool in tools for word in [tool.name, *tool.input_schema.get("properties", [])]
        )
        assert {"run_command", "command", "template", "notebook"} <= set(words.split())
        assert not re.search("policy|allow|approv|grant|secret|agent|permission", words)
        assert "not been handed" in await call("run_command", sandbox="operators", command="true", fails=True)
        assert "admin" in await call("create_sandbox", template="tar:/etc/passwd", name="x", fails=True)
        assert "ceiling" in await call("remember", notebook="team", key="k", text="t", fails=True)
        await call("remember", notebook="mcp", key="k", text="t")
        await call("create_sandbox", template="base", name="own")
        assert "403" in await call("run_command", sandbox="own", command="curl -fsS https://b.example.test")

    session(over_stdio(server), use)
    server.space("rm operators own")
    as_operator = httpx.post(f"{server.url}/mcp", headers={"X-API-Key": os.environ["E2B_API_KEY"]})
    assert as_operator.status_code == 403 and "never as the operator" in as_operator.text
