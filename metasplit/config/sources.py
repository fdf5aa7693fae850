"""The text of a user's module as it was imported, and what that text says its names hold."""

import ast
import builtins
import contextlib
import functools
import inspect
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
NOT_LITERAL = (ast.Name, ast.Attribute, ast.Call, ast.Lambda)

_first_read: dict[str, tuple[Any, Any, "Source"]] = {}


class Source:
    """A name is qualified as Python does it: SCALE, Net.width, or Net.forward.scale for a default argument.

    The first base of a class is Net.bases.0.
    """

    def __init__(self, text: str, namespace: dict[str, Any]) -> None:
        self.text, self.namespace = text, namespace
        self.defined: set[str] = set()
        self.references: dict[str, list[str]] = {}
        """Where the text gives a value by its name, such as nn.ReLU, the parts of that name."""
        self.literals: dict[str, Any] = {}
        self.assigned: Counter[str] = Counter()
        self.imports: dict[str, str] = {}
        self._first_lines: dict[str, int | None] = {}
        self._codes: list[CodeType] = []
        try:
            tree = ast.parse(text)
            self._codes = list(nested_codes(compile(tree, "", "exec", dont_inherit=True)))
        except SyntaxError:  # half-way through an edit, so it explains nothing
            return
        self._read(tree, "")
        self.imports = {name: path for name, path in _imports(tree) if not self.assigned[name]}
        self.literals = {name: value for name, value in self.literals.items() if self.assigned[name] < 2}

    def defines(self, function: FunctionType) -> bool:
        code = function.__code__
        return code in self._codes and self._first_lines.get(code.co_qualname) in (None, code.co_firstlineno)

    def refers_to(self, name: str, value: Any) -> bool:
        """Whether the text gives `name` by another name, which holds `value`."""
        with contextlib.suppress(KeyError, AttributeError):
            root, *attributes = self.references[name]
            return functools.reduce(getattr, attributes, (vars(builtins) | self.namespace)[root]) is value
        return False

    def members(self, cls: type) -> set[str]:
        """The methods and constants that the text gives a class."""
        names = (name.rpartition(".") for name in (*self._first_lines, *self.assigned))
        return {name for scope, _, name in names if scope == cls.__qualname__ and not name.startswith("__")}

    def _read(self, parent: ast.AST, scope: str) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                self.defined.add(scope + node.name)
            if isinstance(node, FUNCTIONS):
                is_certain = isinstance(parent, ast.Module | ast.ClassDef) and not node.decorator_list
                self._first_lines[scope + node.name] = node.lineno if is_certain else None
                given = node.args
                positional = zip((given.posonlyargs + given.args)[::-1], given.defaults[::-1], strict=False)
                for argument, default in (*positional, *zip(given.kwonlyargs, given.kw_defaults, strict=True)):
                    self._read_value(f"{scope}{node.name}.{argument.arg}", default)
            elif isinstance(node, ast.ClassDef):
                for index, base in enumerate(node.bases or [ast.Name("object")]):
                    self._read_value(f"{scope}{node.name}.bases.{index}", base)
                self._read(node, f"{scope}{node.name}.")
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                if not (isinstance(parent, ast.AnnAssign) and parent.value is None):
                    self.assigned[scope + node.id] += 1
                if isinstance(parent, ast.Assign | ast.AnnAssign):
                    self._read_value(scope + node.id, parent.value)
            elif not isinstance(node, ast.comprehension):
                self._read(node, scope)

    def _read_value(self, name: str, node: ast.expr | None) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            self.references[name] = ast.unparse(node).split(".")
        # Not literal_eval, which refuses 1 / 3. Without names and calls, nothing else can run.
        if node is not None and not any(isinstance(part, NOT_LITERAL) for part in ast.walk(node)):
            self.literals[name] = eval(compile(ast.Expression(node), "", "eval"), {})


def _imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """The dotted path of each name that a plain, absolute import binds."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((alias.asname or alias.name, f"{node.module}:{alias.name}") for alias in node.names)


def source_of(module: ModuleType | None) -> Source | None:
    """As first seen since the module was last loaded. None where there is no file, as in a notebook."""
    if module is None:
        return None
    known, spec, source = _first_read.get(module.__name__, (None, None, None))
    if spec is module.__spec__ and known is module:  # a reload makes a new spec
        return source
    if (text := text_on_disk(module)) is None:
        return None
    _first_read[module.__name__] = module, module.__spec__, Source(text, vars(module))
    return _first_read[module.__name__][2]


def text_on_disk(module: ModuleType) -> str | None:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        return None


def is_library(name: str | None) -> bool:
    """Whether a module belongs to Python, to metasplit or to an installed package, and so is not being edited."""
    modules = (sys.modules.get(name or ""), sys.modules.get((name or "").partition(".")[0]))
    for module in filter(None, modules):
        if file := vars(module).get("__file__"):
            return is_library_file(file)
    return name in sys.builtin_module_names and name != "__main__"


def is_library_file(file: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(installed) or any(map(Path(file).is_relative_to, LIBRARY_FOLDERS))


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)
