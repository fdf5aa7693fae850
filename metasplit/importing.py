"""Finds a user's own function or class from its dotted path."""

import hashlib
import inspect
import os
import pkgutil
import sys
from typing import Any

from metasplit.errors import MetasplitError


def locate(key: str, path: str) -> Any:
    # An installed command, unlike `python -m`, does not look in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise MetasplitError(
            f"{key}={path} cannot be imported ({error}). "
            "Give module.name, in the current folder or an installed package."
        ) from error


def source_fingerprint(target: Any) -> str:
    """Of the module that defines `target`, so that edited code starts a new run instead of reusing an old result."""
    target = inspect.unwrap(target)
    try:
        source = inspect.getsource(inspect.getmodule(target) or target)
    except (OSError, TypeError):  # defined in a notebook: there is only the compiled code
        members = (
            [member for cls in target.__mro__ for member in vars(cls).values()] if inspect.isclass(target) else [target]
        )
        source = "".join(_describe(member.__code__) for member in members if inspect.isfunction(member))
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _describe(code: Any) -> str:
    constants = [_describe(constant) if inspect.iscode(constant) else constant for constant in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
