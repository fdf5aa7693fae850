"""Gives each command odd arguments, and demands a result or a short error, under a cap on memory and time.

python -m tests.commands.fuzz CASES_OF_EACH_KIND [SEED]
"""

import contextlib
import io
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import metasplit
from metasplit.commands.arguments import PATH_KEYS, parse
from metasplit.commands.main import main
from metasplit.config.composition import options
from metasplit.config.settings import Settings
from metasplit.schema import keys
from tests.data.fuzz import LONGEST_MESSAGE, SECONDS, cap_resources
from tests.helpers import arguments, make_pictures, write_split_folders

DATA = {"data": "folder", "data.root": "root", "data.size": 16}
TINY = DATA | {"model.filters": 2, "way": 2, "shot": 1, "steps": 1, "meta_batch": 1, "device": "cpu"}
TINY |= {"eval.episodes": 2, "eval.val_episodes": 1, "inner.steps": 2, "eval.inner_steps": 1}
# None is a valid but slow size, and none is a path out of the working folder.
NUMBERS = ["0", "1", "2", "3", "-1", "0.5", "1e-305", "1e-38", "1e38", "1e305", "nan", "-inf", "9" * 20, "9" * 5000]
TEXTS = [
    *("", " ", "null", "true", "x", "λ", "²", "\udcff", "a\nb", "x" * 5000, "~nouser/x", "loop", "loop/x", "file", "~"),
    *("[]", "[1,2]", "[[1]]", "[a,null]", "{}", "{a:1}", "{1: 2}", "{name: [1]}", "1,2", ",", "'", "[", "[" * 3000),
    *("${", "${x}", "${way}", "???", "*a", "&a [*a]", "!!set {1}", "!!binary QQ==", "2024-13-01", "2024-01-01", "0x_"),
]
ODD_KEYS = ["", ".", "a..b", "inner", "eval", "way.x", "model.args.a", "method.args.a", "+x", "~way", "λ", "x" * 5000]
SETTINGS = [*keys(Settings), "method", "model", "data", "recipe", "tuned"]
ADJUSTABLE = ["lam", "inner.lr", "eval.inner_steps", "device", "precision", "output", "run"]
SCORING = ["split", "way", "shot", "data", "data.root", "data.size", "eval.episodes", "eval.queries", "compute.chunk"]


def commands(run):
    """Each command's sound arguments, and the keys to spoil."""
    return {
        "train": (TINY, [*SETTINGS, "experiment", "column", "arm"]),
        "Python": (TINY, SETTINGS),
        "evaluate": ({"run": run}, ADJUSTABLE + SCORING),
        "predict": ({"run": run, "support": "root/val", "query": "root/test"}, [*ADJUSTABLE, "support", "query"]),
        "prepare_data": (DATA, [key for key in SETTINGS if key.startswith("data")]),
        "report": ({"runs": "kept", "output": "report"}, ["runs", "by", "output"]),
    }


def spoiled(command, sound, known, rng):
    changes = {"method": rng.choice(options("method"))} if command in ("train", "Python") else {}
    for _ in range(rng.choice([1, 1, 1, 2])):
        key = rng.choice(ODD_KEYS if rng.random() < 0.1 else known)
        changes[key] = rng.choice(TEXTS if key in PATH_KEYS else rng.choice([NUMBERS, NUMBERS, TEXTS]))
    return [command, *arguments(sound | changes)]


def outcome_of(line):
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            metasplit.train(**parse(line[1:], "")) if line[0] == "Python" else main(line)
    except metasplit.MetasplitError:
        assert line[0] == "Python"
        return "refused"
    except SystemExit as stop:
        message = str(stop.code).replace(os.getcwd(), "")
        assert message.startswith("error: ") and len(message) < LONGEST_MESSAGE, message[:500]
        assert "Memory ran out" not in message
        return "refused"
    return "done"


def fuzz(cases, seed):
    write_split_folders(Path("root"), make_pictures(classes=(3, 3, 3)))
    Path("loop").symlink_to("loop")
    Path("file").write_text("text")
    run, outcomes = metasplit.train(**TINY, out="kept").path, Counter()
    for command, (sound, known) in commands(run).items():
        for case in range(cases):
            line = spoiled(command, sound, known, random.Random(f"{command} {seed} {case}"))
            signal.alarm(3 * SECONDS)
            try:
                outcomes[f"{command}: {outcome_of(line)}"] += 1
            except Exception:
                outcomes[f"{command}: failed"] += 1
                odd = [ascii(argument[:40]) for argument in line if argument not in arguments(sound)]
                print(*odd, f"\n{traceback.format_exc(-2, chain=False)[:900]}", file=sys.stderr)
            signal.alarm(0)
            shutil.rmtree("runs", ignore_errors=True)
    return dict(sorted(outcomes.items()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["TQDM_DISABLE"] = "1"
    cap_resources()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["HOME"] = scratch
        counts = fuzz(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
    print(json.dumps(counts, indent=2))
    sys.exit(any(outcome.endswith("failed") for outcome in counts))
