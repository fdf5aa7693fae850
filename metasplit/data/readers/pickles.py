"""Reads the published pickles without letting them run code.

Nothing that a pickle names is ever called, NumPy included. Each allowed name maps to an inert stand-in.
"""

import os
import pickle
import struct
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from metasplit.data.filesystem import refuse_failed_download
from metasplit.data.unread_kinds import UnreadKind
from metasplit.errors import MetasplitError

WHAT_IS_READ = (
    "Save uint8 `images` of (N, rows, columns, 3) and their `labels` with np.savez or, with data=arrays, `features` of "
    "any shape. metasplit.prepare takes other data."
)
PACKINGS = {b"PK\3\4": "a zip file, as torch.save writes", b"\x1f\x8b": "gzipped", b"\x93NUMPY": "an npy file"}


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.value = np.dtype(code)
        if self.value.kind not in "biufSUO":
            raise UnreadKind(f"it holds an array of type {self.value}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])
        if self.value.kind in "SU" and self.value.itemsize != state[5]:
            raise ValueError("a text array has the wrong width")


class PickledArray:
    """Becomes an array through `np.asarray`. Until then its bytes exist once, however the pickle spelt them."""

    __slots__ = ("_content", "_dtype", "_order", "_shape")

    def __init__(self, content: Any = b"", dtype: Any = None, shape: Any = (), order: str = "C") -> None:
        self._content, self._dtype, self._shape, self._order = content, dtype, shape, order

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self._shape, self._dtype, fortran, self._content = state
        self._order = "F" if fortran else "C"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._dtype.value.hasobject:
            return np.fromiter(self._content, object, len(self._content)).reshape(self._shape)
        content = self._content.encode("latin1") if isinstance(self._content, str) else self._content
        order: Any = self._order
        return np.asarray(np.frombuffer(content, self._dtype.value).reshape(self._shape, order=order), dtype)


def _keep_as_text(text: str, encoding: str) -> str:
    """Python 3 writes bytes under protocol 2 as encode(text, "latin1"). A second copy would double the memory."""
    if encoding not in ("latin1", "latin-1"):
        raise ValueError(f"it asks for the codec {encoding!r}")
    return text


_STAND_INS: dict[str, Any] = {
    "numpy.ndarray": None,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: PickledArray(),
    "numpy.core.multiarray.scalar": lambda dtype, content: np.asarray(PickledArray(content, dtype)).item(),
    "numpy.core.numeric._frombuffer": PickledArray,
    "_codecs.encode": _keep_as_text,
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
    "builtins.list": None,  # named as a defaultdict's factory
    "__builtin__.list": None,
}


class _Bounded:
    """A file that is never asked for more than it has, whatever length a damaged pickle states."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self.readline = file, os.fstat(file.fileno()).st_size, file.readline

    def read(self, count: int) -> bytes:
        if count > self._size:
            raise EOFError("it ends too soon")
        return self._file.read(count)


class _Unpickler(pickle._Unpickler):
    """The one in Python, because the one in C fills gigabytes of memory for one damaged index into its memo."""

    def _load_bytearray(self: Any) -> None:
        self.append(self.read(*struct.unpack("<Q", self.read(8))))

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: _load_bytearray}

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core")
        if key not in _STAND_INS:
            raise UnreadKind(f"it asks for {module}.{name}, which is not plain data and could run code")
        stand_in = _STAND_INS[key]
        # A fresh wrapper, because a pickle can set attributes on whatever it is handed.
        return lambda *arguments: stand_in(*arguments)


def unpickle(file: IO[bytes]) -> Any:
    return _Unpickler(_Bounded(file), encoding="latin1").load()  # type: ignore[arg-type]


def load_pickle(path: Path) -> Any:
    refuse_failed_download(path)
    try:
        with path.open("rb") as file:
            if packing := next((kind for mark, kind in PACKINGS.items() if file.peek().startswith(mark)), None):
                raise UnreadKind(f"it is {packing}, and no plain pickle")
            content = unpickle(file)
        return _with_text_keys(content) if isinstance(content, dict) else content
    except UnreadKind as error:
        raise MetasplitError(f"Refused {path}: {str(error)[:200]}. {WHAT_IS_READ}") from error
    except (EOFError, pickle.UnpicklingError, struct.error, LookupError) as error:
        raise MetasplitError(f"{path} is cut short or is not a pickle. Download it again.") from error
    except Exception as error:
        raise MetasplitError(
            f"Refused {path}: {str(error)[:200] or type(error).__name__}. Get the published file again."
        ) from error


def _with_text_keys(content: dict[Any, Any]) -> dict[Any, Any]:
    renamed = {key.decode("latin1") if isinstance(key, bytes) else key: value for key, value in content.items()}
    if len(renamed) < len(content):
        raise ValueError("it has one key twice, as text and as bytes")
    return renamed
