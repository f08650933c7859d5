"""LangChain's own tests of a sandbox."""

import pytest
from langchain_tests import integration_tests
from space_sandbox.adapters.deepagents import SpaceBackend


class TestStandard(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, runtime, harness):
        with runtime.sandboxes.create(harness) as sandbox:
            yield SpaceBackend(sandbox)


def test_the_model_is_told_of_its_mistakes(sandbox):
    backend = SpaceBackend(sandbox)
    assert backend.execute("echo 1; echo 2 >&2; echo 3").output == "1\n2\n3\n"
    assert "Syntax error" in backend.execute("if").output
    late = backend.execute("sleep 1000", timeout=1)
    assert (late.exit_code, "timed out" in late.output) == (124, True)
