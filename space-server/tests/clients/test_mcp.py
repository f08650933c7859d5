"""The official MCP client, over both transports."""

import asyncio
import os
import re

import httpx
import httpx2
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
        assert await on("list_files", path=".") and "offset=16384" in await on("read_file", path=name)
        assert await on("read_file", path=name, offset=16384) == "é" * 1808
        ran = await on("run_command", command="seq 100000; echo bad >&2; exit 2")
        assert len(ran) < 17_000 and re.search(
            r"status: 2\n<stdout>\n1\n.*left out.*\n100000\n.*bad", ran, re.DOTALL
        )
        assert "raise `timeout`" in await on("run_command", command="sleep 600", timeout=1)
        assert "No such file" in await on("read_file", path="missing", fails=True)

        saved = await on("checkpoint", label="before")
        await on("run_command", command=f"rm {name}")
        assert saved in await on("list_checkpoints")
        await on("fork", name="other")
        await on("read_file", sandbox="other", path=name, fails=True)
        assert "To undo" in await on("rewind", checkpoint=saved)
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


def test_a_model_has_no_way_to_more_than_it_was_given(server):
    server.space("create base --name operators --allow b.example.test")

    async def use(client, call):
        tools = (await client.list_tools()).tools
        words = " ".join(
            word for tool in tools for word in [tool.name, *tool.input_schema.get("properties", [])]
        )
        assert "run_command" in words and not re.search(
            "policy|allow|approv|grant|secret|agent|permission", words
        )
        assert "not been handed" in await call("run_command", sandbox="operators", command="true", fails=True)
        assert "admin" in await call("create_sandbox", template="tar:/etc/passwd", name="x", fails=True)
        await call("remember", notebook="team", key="k", text="t", fails=True)
        await call("remember", notebook="mcp", key="k", text="t")
        await call("create_sandbox", template="base", name="own")
        assert "403" in await call("run_command", sandbox="own", command="curl -fsS https://b.example.test")

    session(over_stdio(server), use)
    server.space("rm operators own")
    as_operator = httpx.post(f"{server.url}/mcp", headers={"X-API-Key": os.environ["E2B_API_KEY"]})
    assert as_operator.status_code == 403 and "never as the operator" in as_operator.text
