"""Whether both methods learn on the GPU by default: `python -m metasplit.benchmark.learning [DATA=DIR ...]`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from metasplit.api import train
from metasplit.errors import MetasplitError


def learns(name: str, root: str | None, folder: Path, device: str) -> bool:
    """Each method must pass the untrained network on the validation classes, by more than both intervals."""
    data = {"name": name, "root": root, "cache": folder / "cache"}
    untrained, *trained = (
        train(data=data, device=device, out=folder / "runs", **settings).results
        for settings in ({"steps": 0}, {"method": "train-train"}, {"method": "train-val"})
    )
    for results in (untrained, *trained):
        scores = (f"{s} {100 * results[s]['accuracy']:.1f} ± {100 * results[s]['ci95']:.1f}" for s in ("val", "test"))
        print(
            f"{name}, {results['method'] if results['steps'] else 'untrained'}: {', '.join(scores)}; "
            f"{results['tasks']} tasks in {results['seconds']} s, {results['kernels']} kernels, "
            f"graphs {'/'.join(results['cuda_graphs']) or 'off'}"
        )
    bar = untrained["val"]["accuracy"] + untrained["val"]["ci95"]
    return all(results["val"]["accuracy"] - results["val"]["ci95"] > bar for results in trained)


def main(arguments: Sequence[str]) -> None:
    wanted = [argument.partition("=")[::2] for argument in arguments or ["glyphs"]]
    try:
        with tempfile.TemporaryDirectory() as folder:
            failed = [name for name, root in wanted if not learns(name, root or None, Path(folder), "cuda")]
    except MetasplitError as error:
        sys.exit(f"error: {error}")
    if failed:
        sys.exit(f"error: A method did not clearly pass the untrained network on {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
