"""Inspect AI's own checks, and an evaluation."""

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import SandboxUnavailableError, sandbox
from inspect_ai.util._sandbox.self_check import *
from space_sandbox.adapters.inspect import SpaceEnvironment


@pytest.fixture
async def sandbox_env(harness):
    await SpaceEnvironment.task_init("check", harness)
    yield (await SpaceEnvironment.sample_init("check", harness, {}))["default"]
    await SpaceEnvironment.task_cleanup("check", harness, True)


async def test_a_models_mistake_is_a_result_and_our_failure_is_an_error(sandbox_env):
    result = await sandbox_env.exec(["nope"])
    assert (result.returncode, "nope" in result.stderr) == (127, True)
    await sandbox_env.sandbox.remove()
    with pytest.raises(SandboxUnavailableError):
        await sandbox_env.exec(["nope"])


def test_each_sample_of_an_evaluation_starts_afresh(runtime, tmp_path):
    @solver
    def append_and_read():
        async def solve(state, _):
            ran = await sandbox().exec(["sh", "-c", "cat given >> /built; cat /built"])
            state.output = ModelOutput.from_content("none", ran.stdout)
            return state

        return solve

    (tmp_path / "Dockerfile").write_text("FROM base\nRUN printf 1 > /built\nWORKDIR /tmp\n")
    samples = [Sample("read", target=f"1{it}", files={"given": f"{it}"}) for it in range(1, 4)]
    task = Task(
        samples,
        solver=append_and_read(),
        scorer=match("exact"),
        sandbox=("space", str(tmp_path / "Dockerfile")),
    )
    (log,) = eval(task, model="mockllm/model", log_dir=str(tmp_path), display="none")
    assert (log.error, log.results.scores[0].metrics["accuracy"].value) == (None, 1)
    assert not [it for it in runtime.sandboxes.list() if "inspect-task" in it["labels"]]
