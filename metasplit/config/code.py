"""Identifies a user's method or model by the code that will run, which need not be what its file says."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import io
import logging
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from metasplit.config.sources import Source, is_library, is_library_file, nested_codes, source_of, text_on_disk

logger = logging.getLogger(__name__)


class Code(NamedTuple):
    source: str
    """A hash of the defining file and of any way in which the loaded code departs from it. Without a file, of all."""
    reaches: str | None
    """A hash of what it uses that the file does not spell out: the user's other modules, and computed values."""
    unreadable: list[str]
    """The names of values that it uses and that neither hash can cover."""


def identify(target: Any) -> Code:
    module = inspect.getmodule(inspect.unwrap(target))
    walk = _Walk(source_of(module))
    walk.note("", target, walk.home)
    for name in sorted(walk.edited):
        logger.warning(
            "%s was edited after it was imported, so the code from before the edit runs, and names the run. "
            "To run the new code, restart Python or call importlib.reload.",
            name,
        )
    if walk.home is None:
        return Code(_digest(repr((walk.departures, walk.reached))), None, walk.unreadable)
    source = _digest(walk.home.text + "".join(walk.departures))
    return Code(source, _digest(repr(walk.reached)) if walk.reached else None, walk.unreadable)


class _Walk:
    """Follows globals, defaults, closures and class members through the user's code, and stops at libraries."""

    def __init__(self, home: Source | None) -> None:
        self.home = home
        self.departures: list[str] = []
        self.reached: list[str] = []
        self.unreadable: list[str] = []
        self.edited: set[str] = set()
        self._seen: dict[int, Any] = {}

    def note(self, name: str, value: Any, source: Source | None, attributes: tuple[str, ...] = ()) -> None:
        """Records what `name` holds, unless its `source` says so already. Of a module, only `attributes` are used."""
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            inner = self._source(value)
            for attribute in (attribute for attribute in attributes if attribute in vars(value)):
                others = tuple(other for other in attributes if other != attribute)
                self.note(attribute, vars(value)[attribute], inner, others)
        try:
            description = self._describe(value)
        except Exception:  # pickle raises whatever an object's own methods do
            description = type(value).__qualname__
            self.unreadable += [name] * (source is None)  # in a file, the text has to vouch for it
        if source and name in source.literals:
            if description != self._describe(source.literals[name]):
                # A list or a dict may be filled by the file itself.
                (self.reached if isinstance(value, list | dict | set) else self.departures).append(name + description)
        elif source and name in source.imports and _is_code(value):
            self.departures += [name + description] * (not _is_at(source.imports[name], value))
        elif source is None or not _is_code(value) or not self._is_as_written(name, value, source):
            self.reached.append(name + description)

    def _is_as_written(self, name: str, value: Any, source: Source) -> bool:
        """Whether the text accounts for this function, class or module being under this name."""
        if "." not in name:
            return name not in source.assigned and (name not in source.defined or _is_named(name, value, source))
        if source.refers_to(name, value):
            root = source.references[name][0]
            if root in source.imports:
                self.note(root, source.namespace[root], source)
            return True
        is_pythons_own = name.endswith("__") and name not in source.defined and name not in source.assigned
        return is_pythons_own or _is_named(name, value, source)

    def _describe(self, value: Any) -> str:
        stream = io.BytesIO()
        pickler = _Pickler(stream, protocol=4)
        pickler.fast, pickler.stand_in = True, self._stand_in  # without its memo, equal values give equal bytes
        pickler.dump(value)
        return hashlib.sha256(stream.getvalue()).hexdigest()

    def _stand_in(self, value: Any) -> str | None:
        """For what pickle would refuse, record by name alone, or write differently each time."""
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            return f"{value.dtype}{value.shape}{hashlib.sha256(content).hexdigest()}"
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self._describe, value)))
        if isinstance(value, CodeType):
            return self._describe((value.co_code, value.co_names, value.co_varnames, value.co_consts))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, FunctionType | type):
            # Numbered, since two lambdas have one name.
            if id(value) not in self._seen:
                self._seen[id(value)] = value, len(self._seen)
                self._enter_class(value) if isinstance(value, type) else self._enter_function(value)
            number = self._seen[id(value)][1] if "<" in value.__qualname__ else ""
            return f"{value.__module__}.{value.__qualname__}{number}"
        return self._describe(wrapped) if (wrapped := _wrapped(value)) else None

    def _enter_function(self, function: FunctionType) -> None:
        code, name, module = function.__code__, function.__code__.co_qualname, function.__globals__.get("__name__", "")
        if is_library(module):
            self._describe(_wrapped(function))
            return
        source = self._source(sys.modules.get(module))
        if source and code.co_filename.startswith("<"):  # generated from the file's text, as by `dataclass`
            return
        if source is None:
            self.reached.append(name + self._describe(code))
        elif not source.defines(function):
            self._depart(module, name + self._describe(code))
        attributes = tuple(dict.fromkeys(word for part in nested_codes(code) for word in part.co_names))
        for key, value in _values_used(function):
            self.note(key, value, source, attributes)

    def _enter_class(self, cls: type) -> None:
        if is_library(cls.__module__):
            return
        source = self._source(sys.modules.get(cls.__module__))
        if source and (absent := sorted(name for name in source.members(cls) if name not in vars(cls))):
            self._depart(cls.__module__, repr(absent))
        for index, base in enumerate(cls.__bases__):
            self.note(f"{cls.__qualname__}.bases.{index}", base, source)
        for name, value in vars(cls).items():
            if _is_code(value) or not name.startswith(("__", "_abc_")):
                self.note(f"{cls.__qualname__}.{name}", value, source)

    def _source(self, module: ModuleType | None) -> Source | None:
        source = source_of(module)
        if module and source and id(module) not in self._seen:
            self._seen[id(module)] = module, None
            self.reached += [_digest(source.text)] * (source is not self.home)
            self.edited |= {module.__name__} if text_on_disk(module) != source.text else set()
        return source

    def _depart(self, module: str, description: str) -> None:
        self.edited.add(module)
        self.departures.append(description)


class _Pickler(pickle.Pickler):
    stand_in: Any

    def persistent_id(self, value: Any) -> str | None:
        return self.stand_in(value)


def _values_used(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults, closure and attributes, the globals that it reads, and the user's modules that it imports."""
    code = function.__code__
    defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    own = {**dict(defaults), **(function.__kwdefaults__ or {}), **vars(function)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            own[name] = cell.cell_contents
    yield from ((f"{code.co_qualname}.{name}", value) for name, value in own.items())
    steps = [(step.opname, step.argval) for part in nested_codes(code) for step in dis.get_instructions(part)]
    for name in dict.fromkeys(name for kind, name in steps if kind in ("LOAD_GLOBAL", "LOAD_NAME")):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for index, (kind, name) in enumerate(steps):
        if kind == "IMPORT_NAME":
            level = next(level for _, level in steps[index::-1] if isinstance(level, int))
            with contextlib.suppress(ImportError, ValueError):
                path = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
                top = importlib.util.find_spec(path.partition(".")[0])
                if top and not is_library(top.name) and not is_library_file(top.origin or ""):
                    yield path, importlib.import_module(path)


def _wrapped(value: Any) -> tuple[Any, ...]:
    """The functions inside a property, a static method or what a decorator made."""
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None
    return (wrapped,) if wrapped and not inspect.ismethod(value) else ()


def _is_named(name: str, value: Any, source: Source) -> bool:
    """Whether it is, or wraps, what the source's `def` or `class` of that name made."""
    if wrapped := _wrapped(value):
        return _is_named(name, wrapped[0], source)
    path = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    return path == (source.namespace["__name__"], name)


def _is_at(path: str, value: Any) -> bool:
    try:
        return pkgutil.resolve_name(path) is value
    except (ImportError, AttributeError):
        return False


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | type | ModuleType) or inspect.isbuiltin(value) or bool(_wrapped(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
