"""The interpreter with Matplotlib. It runs on the host, as the guests of the tests have no such package."""

import json
import subprocess
import sys
from pathlib import Path


def test_each_figure_is_a_result(tmp_path):
    kernel = Path(__file__).parents[2] / "src/e2b/kernel.py"
    code = (
        "import matplotlib.pyplot as p\np.plot([1]); p.show(); p.close()\np.plot([2]); p.show()\np.plot([3]);"
    )
    with open(tmp_path / "events", "w+") as events:
        command, request = (
            [sys.executable, kernel, str(events.fileno()), "python"],
            json.dumps({"code": code}),
        )
        subprocess.run(command, input=request, text=True, pass_fds=[events.fileno()], check=True)
        events.seek(0)
        results = [event for event in map(json.loads, events) if event["type"] in ("result", "error")]
    pictures = {result.get("png", "") for result in results}
    assert len(pictures) == 3 and all(picture.startswith("iVBORw0KGg") for picture in pictures), results
