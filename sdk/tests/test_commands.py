"""Commands and processes."""

import asyncio
import pickle
from datetime import timedelta

import pytest
from conftest import until
from space_sandbox import (
    AsyncRuntime,
    CallInterruptedError,
    CommandFailedError,
    InvalidInputError,
    MiB,
    NotFoundError,
)
from space_sandbox._blocking import UNDOING

EVERY_BYTE = bytes(range(256))


def test_a_command_has_its_settings_and_bytes_stay_bytes(sandbox):
    ran = sandbox.shell(
        "echo $A $PWD $(id -un); cat >&2; exit 3",
        env={"A": "a b"},
        workdir="/tmp",
        user="nobody",
        input=EVERY_BYTE,
    )
    assert (ran.stdout, ran.stderr_bytes, ran.code, ran.success) == (
        "a b /tmp nobody\n",
        EVERY_BYTE,
        3,
        False,
    )
    assert sandbox.run(["echo", "$A", "*"]).check().stdout == "$A *\n"
    with pytest.raises(CommandFailedError, match="status 143\nlast words"):
        sandbox.shell("echo last words >&2; kill $$").check()


@pytest.mark.parametrize("timeout", [0.2, "200ms", timedelta(milliseconds=200)])
def test_a_timeout_keeps_the_output(sandbox, timeout):
    ran = sandbox.shell("sleep 1000", timeout=timeout)
    assert (ran.timed_out, ran.success) == (True, False)


def test_a_missing_program_is_told_from_a_missing_sandbox(sandbox):
    with pytest.raises(NotFoundError, match="nope") as mistake:
        sandbox.run(["nope"])
    sandbox.remove()
    with pytest.raises(NotFoundError) as failure:
        sandbox.run(["nope"])
    assert [it.value.from_guest for it in [mistake, failure]] == [True, False]
    assert pickle.loads(pickle.dumps(mistake.value)).from_guest


def test_a_mistake_is_named(sandbox):
    for options, cause in [({"cwd": "/"}, "cwd"), ({"timeout": -1}, "-1"), ({"timeout": "soon"}, "soon")]:
        with pytest.raises(InvalidInputError, match=cause):
            sandbox.shell("true", **options)


def test_large_input_and_output_arrive_whole(sandbox):
    data = EVERY_BYTE * (80 << 10)
    assert sandbox.run(["cat"], input=data).stdout_bytes == data
    assert sandbox.run(["true"], input=data).success
    seen = bytearray()
    ran = sandbox.shell(
        f"head -c {3 * MiB} /dev/zero", max_output=10, on_output=lambda it: seen.extend(it.data)
    )
    assert (len(seen), ran.stdout_bytes, ran.truncated) == (3 * MiB, bytes(10), True)
    assert sandbox.shell("echo four", max_output=4).truncated


def test_a_command_is_killed_when_its_caller_gives_up(sandbox):
    def give_up(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sandbox.shell("echo begun; sleep 1000", on_output=give_up)
    assert sandbox.attach(sandbox.processes()[-1]["process"]).wait().signal == 9


async def test_a_cancelled_call_kills_its_command_and_a_rewind_interrupts_one(runtime):
    async with AsyncRuntime() as own, await own.sandboxes.create("base") as sandbox:
        before = await sandbox.checkpoint()

        async def begin():
            count = len(await sandbox.processes())
            call = asyncio.create_task(sandbox.shell("sleep 1000"))
            while len(processes := await sandbox.processes()) == count:
                await asyncio.sleep(0.05)
            return call, sandbox.attach(processes[-1]["process"])

        call, process = await begin()
        call.cancel()
        assert (await process.wait()).signal == 9
        call, _ = await begin()
        await sandbox.rewind(before)
        with pytest.raises(CallInterruptedError):
            await call


def test_a_process_goes_on_in_a_fork(sandbox):
    process = sandbox.spawn("echo ready; read word; echo $word; cat", open_input=True)
    assert next(process.follow()).data == b"ready\n"
    with sandbox.fork() as fork:
        for one, word in [(process, "left"), (fork.attach(process.id), "right")]:
            one.send(f"{word}\n")
            one.send(EVERY_BYTE, close=True)
            assert one.output().stdout_bytes == f"ready\n{word}\n".encode() + EVERY_BYTE
    assert b"".join(it.data for it in process.follow(stdout_offset=11)) == EVERY_BYTE


def test_output_that_the_guest_no_longer_has_is_reported(sandbox):
    for spool in [False, True]:
        process = sandbox.spawn(f"head -c {3 * MiB} /dev/zero", spool=spool)
        assert process.wait().success
        output = process.output()
        assert (output.truncated, len(output.stdout) == 3 * MiB) == (not spool, spool)


def test_a_terminal_is_resized_and_a_process_is_signalled(sandbox):
    shell = sandbox.spawn(["sh"], terminal={"rows": 24, "columns": 80})
    shell.resize(30, 100)
    shell.send("stty size > /size\n")
    until(lambda: sandbox.fs.exists("/size") and sandbox.fs.read("/size"))
    assert sandbox.fs.read_text("/size") == "30 100\n"
    assert shell.kill().signal == 9
    assert next(it for it in sandbox.processes() if it["process"] == shell.id)["has_terminal"]


async def test_a_cancelled_fork_is_removed_and_a_listener_may_be_a_coroutine(runtime):
    async with AsyncRuntime() as own, await own.sandboxes.create("base") as sandbox:
        async with own.events() as events:
            forking = asyncio.create_task(sandbox.fork(2, labels={"cancelled": "yes"}))
            await anext(events)
            assert forking.cancel()
        await asyncio.wait([forking])
        await asyncio.gather(*UNDOING)
        assert await own.sandboxes.list({"labels.cancelled": "yes"}) == []

        chunks = asyncio.Queue()
        await sandbox.shell("echo heard", on_output=chunks.put)
        assert chunks.get_nowait().data == b"heard\n"
