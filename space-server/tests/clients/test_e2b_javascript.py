import re
import subprocess
from pathlib import Path


def test_the_javascript_sdks():
    suite = Path(__file__).with_name("e2b.test.cjs")
    command = ["node", "--test-reporter=spec", suite]
    ran = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(ran.stdout)
    assert ran.returncode == 0 and re.search(r" pass [1-9]", ran.stdout)
