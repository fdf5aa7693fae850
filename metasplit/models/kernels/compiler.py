"""Builds the C kernels for this CPU, once in each process."""

import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from metasplit.errors import MetasplitError

SHARED = "curvature.c", "inductive.c", "moments.c", "network.c", "peak.c", "pool.c"
EXACT, TILED = ("stem.c", "winograd.c"), ("amx/stem.c", "amx/conv.c")


@functools.cache
def tiled_library(filters: int, channels: int) -> ctypes.CDLL | None:
    """The build with bfloat16 products. None where the CPU, the compiler, the system or the shape rules out AMX."""
    with contextlib.suppress(MetasplitError):
        if (library := build(filters, channels, "float", TILED)).request_tiles():
            return library
    return None


@functools.cache
def build(filters: int, channels: int, real: str, convolutions: tuple[str, ...] = EXACT) -> ctypes.CDLL:
    """Nothing is kept on disk, so a home folder shared by unlike cluster nodes never holds the wrong build."""
    compiler = os.environ.get("CC", "cc")
    flags = ["-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-Wfatal-errors"]
    defines = [f"-DREAL={real}", f"-DFILTERS={filters}", f"-DCHANNELS={channels}"]
    sources = as_one_file(convolutions + SHARED)
    # Some disks keep a file for as long as it is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = Path(folder, "kernels.so")
        try:
            command = [*shlex.split(compiler), *flags, *defines, *sources, "-lm", "-o", str(library)]
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            raise MetasplitError(
                f"The C compiler {compiler!r} could not build the CPU kernels. Install gcc or clang, or set CC."
            ) from error
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            cause = str(error).removeprefix(f"{library}: ")
            raise MetasplitError(
                f"They were built, but cannot be loaded from {Path(folder).parent} ({cause}). If that is mounted "
                "noexec, set TMPDIR to a folder that allows programs."
            ) from error


def as_one_file(names: tuple[str, ...]) -> list[str]:
    """The compiler's arguments. Reading the header of the intrinsics takes as long as compiling a file."""
    *others, last = (str(Path(__file__).parent / name) for name in names)
    return [*(word for other in others for word in ("-include", other)), last]
