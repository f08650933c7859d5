"""The OpenAI Agents SDK, through our client and through its own for E2B."""

import io
import subprocess
from pathlib import Path

import pytest
from agents.sandbox import LocalSnapshotSpec
from agents.sandbox.errors import ExecTimeoutError, WorkspaceReadNotFoundError
from conftest import directly, python_with
from scripts import openai_turn
from space_sandbox import AsyncRuntime
from space_sandbox.adapters.openai_agents import SpaceSandboxClient, SpaceSandboxClientOptions

OPTIONS = SpaceSandboxClientOptions(source="base", options={"labels": {"for": "openai"}})


async def test_a_turn_leaves_no_sandbox(runtime):
    async with AsyncRuntime() as connected:
        await openai_turn.turn(SpaceSandboxClient(connected), OPTIONS)
        assert runtime.sandboxes.list({"labels.for": "openai"}) == []


async def test_a_session_resumes_from_its_snapshot(runtime, tmp_path):
    async with AsyncRuntime() as connected:
        client = SpaceSandboxClient(connected)
        snapshot = LocalSnapshotSpec(base_path=tmp_path)
        async with await client.create(
            manifest=openai_turn.MANIFEST, snapshot=snapshot, options=OPTIONS
        ) as first:
            await first.write(Path("deep/made"), io.BytesIO(b"\xff"))
            assert (await first.exec("id -un", user="nobody")).stdout == b"nobody\n"
            assert (await first.exec("nope", shell=False)).exit_code == 127
            with pytest.raises(ExecTimeoutError):
                await first.exec("sleep 600", timeout=0.2)
        state = client.deserialize_session_state(client.serialize_session_state(first.state))
        async with await client.resume(state) as second:
            assert (await second.read(Path("deep/made"))).read() == b"\xff"
            with pytest.raises(WorkspaceReadNotFoundError):
                await second.read(Path("missing"))


def test_its_own_adapter_for_e2b_works_too(server, tmp_path):
    python = python_with(tmp_path, "openai-agents[e2b]==0.30.0")
    subprocess.run([python, openai_turn.__file__], env=directly(server), check=True)
