"""Runs the built program as a user would."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
BINARY = Path(os.environ.get("OFFSIM_BIN", ROOT / "build/bin/offsim"))


def run(*arguments, cwd=None):
    return subprocess.run(
        [BINARY, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, check=False
    )


def result(*arguments, status=0):
    done = run(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)
