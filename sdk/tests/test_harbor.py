"""Harbor runs a task with its oracle agent."""

import subprocess

from conftest import BIN, ROOT, directly, slow

TASK = {
    "instruction.md": "Write the sum of the numbers in numbers.txt to sum.txt.",
    "task.toml": '[environment]\ncpus = 1\nmemory_mb = 256\nnetwork_mode = "no-network"\n',
    "environment/Dockerfile": "FROM base\nWORKDIR /app\nCOPY numbers.txt .\n",
    "environment/numbers.txt": "20\n22\n",
    "solution/solve.sh": "#!/bin/bash\npython3 -c 'print(sum(map(int, open(\"numbers.txt\"))))' > sum.txt\n",
    "tests/test.sh": "#!/bin/bash\necho $(($(cat /app/sum.txt || echo 0) == 42)) > /logs/verifier/reward.txt\n",
}


def write_task(directory, base):
    for name, text in TASK.items():
        (directory / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "task" / name).write_text(text.replace("FROM base", f"FROM {base}"))


@slow
def test_its_own_adapter_for_e2b_works_too(server, tmp_path):
    write_task(tmp_path, ROOT)
    # The second run finds the first one's build by its tag.
    for agent, reward in [("oracle", "1\n"), ("nop", "0\n")]:
        run = [BIN / "harbor", "run", "--path", "task", "--agent", agent, "--jobs-dir", agent, "--env", "e2b"]
        subprocess.run(run, cwd=tmp_path, env=directly(server), check=True)
        assert [it.read_text() for it in (tmp_path / agent).rglob("reward.txt")] == [reward]
        log = "".join(it.read_text() for it in (tmp_path / agent).rglob("*.log"))
        assert ("build started" in log) == (agent == "oracle")


def test_the_oracle_gets_the_reward_and_an_idle_agent_does_not(runtime, tmp_path):
    write_task(tmp_path, "base")
    for agent, reward in [("oracle", "1\n"), ("nop", "0\n")]:
        run = [BIN / "harbor", "run", "--path", "task", "--agent", agent, "--jobs-dir", agent]
        run += ["--env", "space_sandbox.adapters.harbor:SpaceEnvironment"]
        subprocess.run(run, cwd=tmp_path, check=True)
        assert [it.read_text() for it in (tmp_path / agent).rglob("reward.txt")] == [reward]
    assert not [it for it in runtime.sandboxes.list() if "harbor-trial" in it["labels"]]
