"""One turn of the OpenAI Agents SDK against a scripted model. As a program, it uses the SDK's own adapter for E2B."""

import asyncio

from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

MANIFEST = Manifest(entries={"numbers.txt": File(content=b"20\n22\n")})


async def turn(client, options):
    line = "echo sum=$(($(paste -sd+ numbers.txt))) in $PWD"
    model = ScriptedModel(
        [[function_call("exec_command", {"cmd": line}, call_id="1")], [assistant_message("done")]]
    )
    agent = SandboxAgent(name="adder", model=model, default_manifest=MANIFEST, capabilities=[Shell()])
    config = RunConfig(sandbox=SandboxRunConfig(client=client, options=options), tracing_disabled=True)
    result = await Runner.run(agent, "Add the numbers.", run_config=config)
    (output,) = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert "sum=42 in /workspace" in output and result.final_output == "done", output


if __name__ == "__main__":
    from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions

    asyncio.run(turn(E2BSandboxClient(), E2BSandboxClientOptions("e2b")))
