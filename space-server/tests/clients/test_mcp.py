"""The official MCP client, over both transports."""

import asyncio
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
        known |= {"sandbox": "listed", "path": "/etc/hostname"}
        by_type = {"string": "words", "integer": 1, "array": ["word"]}
        order = {"create_sandbox": 0, "checkpoint": 1, "remove_sandbox": 3}
        tools = sorted((await client.list_tools()).tools, key=lambda tool: order.get(tool.name, 2))
        assert len(tools) == 15
        for tool in tools:
            schema = tool.input_schema
            own = known | {"name": "listed" if tool.name == "create_sandbox" else "listed-fork"}
            own |= {"write_file": {"path": "/tmp/new"}, "list_files": {"path": "/"}}.get(tool.name, {})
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
            for name in schema.get("required", []):
                fewer = {other: value for other, value in arguments.items() if other != name}
                assert name in await call(tool.name, fails=True, **fewer)
        await call("remove_sandbox", sandbox="listed-fork")

    session(over_http(server, key), use)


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
