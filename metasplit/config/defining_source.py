"""The source that defines a user's method or model. It covers the branches that a probe does not take."""

import ast
import contextlib
import hashlib
import inspect
import logging
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from metasplit.config.settings import Settings
from metasplit.importing import locate
from metasplit.meta.algorithm import find_rule
from metasplit.meta.rules import RULES

DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

logger = logging.getLogger(__name__)
_first_read: dict[ModuleType, tuple[Any, str]] = {}


def own_code(settings: Settings) -> dict[str, Any]:
    """The class or function of the "method" and of the "model", where they are the user's."""
    rule, target = settings.method.rule, settings.model._target_
    method = {} if rule in RULES else {"method": find_rule(rule)}
    return method | ({} if target is None else {"model": locate("model._target_", target)})


def source_digest(target: Any) -> str:
    return _digest(defining_source(target))


def defining_source(target: Any) -> str:
    """Its definition and those in its file that it uses, without comments and layout.

    The rest of the file stays out, so that a method can change beside a model without a new pre-training.
    """
    target = inspect.unwrap(target)
    text = _module_text(target)
    if text is None:
        return "\n".join(_without_a_file(target))
    try:
        statements = _used_by(getattr(target, "__qualname__", "").partition(".")[0], ast.parse(text).body)
    except SyntaxError:  # half-way through an edit
        statements = []
    return "\n".join(map(ast.unparse, statements)) or text


def file_digest(target: Any) -> str | None:
    """What a run without a probe recorded as its source. None where there is no file, as in a notebook."""
    text = _module_text(inspect.unwrap(target))
    return None if text is None else _digest(text)


def _used_by(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    names: set[str] = {name}
    while True:
        used = [statement for statement in statements if names.intersection(_bound_by(statement))]
        mentioned = {node.id for statement in used for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if mentioned <= names:
            return used
        names |= mentioned


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not (isinstance(node, ast.For | ast.comprehension) or _is_main_block(node)):  # a script's own variables
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _without_a_file(target: Any) -> Iterator[str]:
    """A notebook keeps the source of each function, and a plain interpreter keeps none."""
    members = [member for cls in target.__mro__ for member in vars(cls).values()] if inspect.isclass(target) else []
    for function in filter(inspect.isfunction, [target, *members]):
        if function.__module__ == target.__module__:
            with contextlib.suppress(OSError, SyntaxError):
                yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))


def _module_text(target: Any) -> str | None:
    """As first read since the module was last loaded, because that is the code that runs."""
    if (module := inspect.getmodule(target)) is None:
        return None
    try:
        on_disk = inspect.getsource(module)
    except (OSError, TypeError):
        return None
    if module not in _first_read or _first_read[module][0] is not module.__spec__:  # a reload makes a new spec
        _first_read[module] = module.__spec__, on_disk
    if (text := _first_read[module][1]) != on_disk:
        logger.warning(
            "%s was edited after it was imported, so the code from before the edit runs, and names the run. "
            "To run the new code, restart Python or call importlib.reload.",
            module.__name__,
        )
    return text


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
