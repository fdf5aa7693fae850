import json
import subprocess
import sys

from tests.helpers import ENVIRONMENT, REPOSITORY


def test_damaged_files_give_only_stores_and_short_errors():
    """In a process of its own, because it caps its memory."""
    command = [sys.executable, "-m", "tests.data.fuzz", "25"]
    finished = subprocess.run(command, env=ENVIRONMENT, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    kinds = ("lists", "JSON splits", "pickles", "NumPy files", "manifests")
    assert set(json.loads(finished.stdout)) == {f"{kind}: {end}" for kind in kinds for end in ("opened", "refused")}
