"""A tree search that forks a warm interpreter at each step, keeps the winner, and carries on from it.

python examples/tree_search.py [IMAGE]
"""

import asyncio
import sys

from space_sandbox import AsyncRuntime, AsyncSandbox

# It runs each line that it is sent, and then prints one number: how far `position` is from the goal.
INTERPRETER = """
import sys
data = list(range(1_000_000))  # Stands for a data set that took long to load.
position = 0
for line in sys.stdin:
    exec(line)
    print(abs(data[777] - position), flush=True)
"""
MOVES = ["position += 512", "position += 256", "position += 8", "position += 1"]


async def attempt(sandbox: AsyncSandbox, process: int, move: str) -> int:
    """Makes a move in a sandbox's copy of the interpreter, and gives the distance that is left."""
    interpreter = sandbox.attach(process)
    seen = next(it["stdout_length"] for it in await sandbox.processes() if it["process"] == process)
    await interpreter.send(move + "\n")
    line = b""
    async for chunk in interpreter.follow(stdout_offset=seen):
        line += chunk.data
        if line.endswith(b"\n"):
            break
    return int(line)


async def main(image: str) -> None:
    async with AsyncRuntime() as runtime:
        best = await runtime.sandboxes.create(image)
        process = (await best.spawn(["python3", "-c", INTERPRETER], open_input=True)).id
        distance = await attempt(best, process, "pass")
        while distance:
            forks = await best.fork(len(MOVES))
            tries = [attempt(fork, process, move) for fork, move in zip(forks, MOVES, strict=True)]
            distances = await asyncio.gather(*tries)
            distance = min(distances)
            winner = distances.index(distance)
            print(f"{MOVES[winner]} leaves {distance}")
            losers = [best, *forks]
            best = losers.pop(winner + 1)
            await asyncio.gather(*(loser.close() for loser in losers))
        print("The winner goes on, and 3 more leave", await attempt(best, process, "position += 3"))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "python:3.12-slim"))
