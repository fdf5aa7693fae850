"""Finds a user's own function or class from its dotted path."""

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
