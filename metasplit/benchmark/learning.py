"""Times both methods' default commands: `python -m metasplit.benchmark.learning [DATA=DIR ...]`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from metasplit.scoring.evaluation import score_lines

COMMAND = sys.executable, "-c", "from metasplit.commands.main import main; main()", "train"


def learns(method: str, settings: Sequence[str], folder: Path) -> bool:
    """Whether validation ends above that of the untrained network, by more than both intervals."""
    out, began = Path(tempfile.mkdtemp(dir=folder)), time.monotonic()
    arguments = [f"method={method}", *settings, f"data.cache={folder / 'cache'}", f"out={out}"]
    if subprocess.run([*COMMAND, *arguments], stdout=subprocess.DEVNULL, check=False).returncode:
        return False
    wall, results = time.monotonic() - began, json.loads(next(out.glob("*/results.json")).read_bytes())
    run, val, test = (results[key] for key in ("seconds", "val_seconds", "test_seconds"))
    print(
        f"{results['data']}, {method}, {results['tasks']:,} tasks, {results['kernels']} kernels, graphs "
        f"{'/'.join(results['cuda_graphs']) or 'off'}",
        *score_lines(results, "test"),
        f"{wall:.0f} s: start-up {wall - run:.0f}, training {run - val - test:.0f}, validation {val:.0f}, "
        f"test {test:.0f}",
        sep="\n  ",
    )
    untrained, best = results["val_history"][0], results["val"]
    return best["accuracy"] - best["ci95"] > untrained["accuracy"] + untrained["ci95"]


def main(arguments: Sequence[str]) -> None:
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        for name, _, root in (argument.partition("=") for argument in arguments or ["glyphs"]):
            settings = [f"data={name}", *[f"data.root={root}"] * bool(root), "device=cuda"]
            failed += [
                f"{one} on {name}" for one in ("train-train", "train-val") if not learns(one, settings, Path(folder))
            ]
    if failed:
        sys.exit(f"error: These failed, or did not clearly pass the untrained network: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
