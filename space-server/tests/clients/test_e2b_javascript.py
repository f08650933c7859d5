import subprocess
from pathlib import Path


def test_the_javascript_sdks():
    suite = Path(__file__).with_name("e2b.test.cjs")
    assert subprocess.run(["node", "--test-reporter=spec", suite], check=False).returncode == 0
