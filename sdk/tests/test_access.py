"""Secrets, approvals and agents."""

import asyncio
import threading

import pytest
from space_sandbox import (
    AsyncRuntime,
    InvalidInputError,
    NotFoundError,
    PermissionDeniedError,
    Runtime,
    Secret,
)

HOST = "api.example.test"
CURL = f'curl -sS -w " %{{http_code}}" -H "Authorization: Bearer $TOKEN" https://{HOST}/'
POLICY = {"allow": [{"host": HOST, "secret": "TOKEN"}], "ask": [{"host": HOST, "methods": ["DELETE"]}]}


def test_a_secret_is_sent_only_while_it_is_lent(runtime, web):
    policy = {"allow": [{"host": HOST, "secret": "TOKEN", "needs_grant": True}]}
    with runtime.sandboxes.create("base", policy=policy) as sandbox:
        secret = sandbox.secret("TOKEN")
        secret.set("the real value")
        with secret.lend():
            assert sandbox.shell(CURL).stdout == "hello 200"
        assert web.seen[-1] == ("GET", "Bearer the real value")
        assert sandbox.shell(CURL).stdout.endswith("403")
        secret.grant(60)
        assert sandbox.shell(CURL).stdout == "hello 200"
        secret.revoke()
        assert sandbox.shell(CURL).stdout.endswith("403")
        assert [it["outcome"] for it in sandbox.audit()] == ["allowed", "refused"] * 2
        assert sandbox.policy()["allow"][0]["needs_grant"]
        with pytest.raises(InvalidInputError, match="secret"):
            sandbox.secret("..").revoke()


def test_callbacks_approve_and_provide(runtime, web, caplog):
    answers = iter(["approve", "deny", True])
    values = iter([ValueError("the password is hunter2"), "first", Secret("second", valid_for="1h")])

    def credentials(request):
        assert (request["name"], request["host"]) == ("TOKEN", HOST)
        if isinstance(value := next(values), Exception):
            raise value
        return value

    with Runtime(approver=lambda _: next(answers), credentials=credentials) as own:
        sandbox = own.sandboxes.create("base", policy=POLICY)
        failed = sandbox.shell(CURL).stdout
        assert not failed.endswith("200") and "hunter2" not in failed + str(sandbox.audit())
        assert "hunter2" in caplog.text
        codes = [sandbox.shell(line).stdout[-3:] for line in [CURL, CURL, *[f"{CURL} -X DELETE"] * 3]]
    assert codes == ["200", "200", "200", "403", "403"]
    assert web.seen[-3:] == [("GET", "Bearer first"), ("GET", "Bearer second"), ("DELETE", "Bearer second")]


async def test_callbacks_that_are_coroutines_run_in_the_callers_loop_and_side_by_side(runtime):
    both = asyncio.Barrier(2)

    async def approver(approval):
        assert threading.current_thread() is threading.main_thread()
        await both.wait()
        return "approve"

    async with AsyncRuntime(approver=approver) as own:
        sandbox = await own.sandboxes.create("base", policy=POLICY, secrets={"TOKEN": "a value"})
        ran = await asyncio.gather(*(sandbox.shell(f"{CURL} -X DELETE") for _ in range(2)))
    assert [it.stdout for it in ran] == ["hello 200"] * 2


def test_an_approval_comes_as_an_event(runtime):
    with runtime.sandboxes.create("base", policy=POLICY, secrets={"TOKEN": "a value"}) as sandbox:
        with runtime.events() as events:
            process = sandbox.spawn(f"{CURL} -X DELETE")
            approval = next(it["approval"] for it in events if it["kind"] == "asked")
        assert runtime.approvals.list() == [approval]
        runtime.approvals.answer(approval["id"], "approve")
        assert process.output().stdout == "hello 200"


def test_a_sandbox_passes_to_an_agent(runtime):
    runtime.agents.set("reviewer", {"notebooks": ["reviews"]})
    assert "reviewer" in runtime.agents.list()
    reviewer = runtime.agent("reviewer")
    sandbox = runtime.sandboxes.create("base", name="work")
    for stranger, error in [(reviewer, PermissionDeniedError), (runtime.namespace("other"), NotFoundError)]:
        with pytest.raises(error):
            stranger.sandboxes.get("work")
    grant = sandbox.hand_off("reviewer", note="have a look")
    assert reviewer.sandboxes.get("work").shell("echo hello").stdout == "hello\n"
    assert reviewer.notes.put("reviews", "a/b c", "looks right", tags=["good"]) == 1
    with pytest.raises(PermissionDeniedError):
        reviewer.notes.put("plans", "a", "mine")
    notes = runtime.notes
    assert (
        notes.search(text="right", tags=["good"])
        == notes.versions("reviews", "a/b c")
        == [notes.get("reviews", "a/b c")]
    )
    assert notes.notebooks() == ["reviews"]
    notes.remove("reviews", "a/b c")
    runtime.agents.revoke(grant["id"])
    assert sandbox.inspect()["grants"][0]["revoked"]
    sandbox.remove()
    runtime.agents.remove("reviewer")
