"""`metasplit <command>`, which the files in `scripts/` also call."""

import importlib
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from metasplit.commands.output import show_progress_messages
from metasplit.errors import MetasplitError, command_failed

COMMANDS = {
    "train": "train one run, or a sweep with -m",
    "evaluate": "score a run, or a folder of runs, again",
    "predict": "classify your own images",
    "export": "write a run as a plain state dict and a card",
    "prepare_data": "convert, check or download a data set",
    "report": "compare finished runs",
    "simulate": "plot the linear theory",
    "benchmark": "time the meta-step",
    "inspect_kernels": "compile and count the Triton kernels, without a GPU",
}


def main(arguments: Sequence[str] | None = None) -> None:
    show_progress_messages()
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    usage = "usage: metasplit <command> [key=value ...]\n" + "".join(
        f"\n  {c:<17}{text}" for c, text in COMMANDS.items()
    )
    if name in ("-h", "--help"):
        print(usage)
        return
    if name.replace("-", "_") not in COMMANDS:
        sys.exit(f"error: There is no command {name!r}.\n{usage}")
    try:
        importlib.import_module(f"metasplit.commands.{name.replace('-', '_')}").main(rest)
    except MetasplitError as error:
        _fail(_shortened(error))
    except OSError as error:
        _fail(f"{_shortened(error)}. Check the path, its permissions and the free space.")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        _fail("Memory ran out. Lower data.size, way, shot, the model's size, inner.steps or compute.workers.")
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(message: str) -> NoReturn:
    command_failed.set()
    sys.exit(f"error: {message}")


def _shortened(error: Exception) -> str:
    """Messages repeat what was typed, and that can be a whole pasted file."""
    return re.sub(r"\S{400,}", lambda word: f"{word[0][:100]}...{word[0][-100:]}", str(error))
