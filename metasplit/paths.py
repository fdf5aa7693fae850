"""Paths as users type them."""

import errno
import os
from pathlib import Path

from metasplit.errors import MetasplitError


def user_path(key: str, value: str | os.PathLike[str]) -> Path:
    """With `~` expanded. It need not exist, but it can be resolved."""
    if not isinstance(value, str | os.PathLike):
        raise MetasplitError(f"{key} must be one path, not a {type(value).__name__}. For several, give their folder.")
    value = os.fspath(value)
    if len(value) > 4096:
        raise MetasplitError(f"{key} has {len(value):,} characters, too many for a path. Check it.")
    try:
        path = Path(value).expanduser()
    except (RuntimeError, ValueError):
        raise MetasplitError(
            f"{key}={value} starts with the home folder of an unknown user. Give the full path."
        ) from None
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if link := next((part for part in (path, *path.parents) if part.is_symlink() and not part.exists()), None):
            raise MetasplitError(f"{key}={value}: {describe_broken_link(link)}") from None
    except OSError as error:
        cause = "it runs into a loop of links" if error.errno == errno.ELOOP else error.strerror
        raise MetasplitError(f"Cannot reach {key}={value}: {cause}. Check the path.") from error
    except ValueError as error:
        raise MetasplitError(f"{key}={value!r} cannot be a path here ({error}). Check it.") from error
    return path


def describe_broken_link(link: str | Path) -> str:
    problem = "does not exist"
    try:
        os.stat(link)
    except OSError as error:
        problem = {errno.ELOOP: "is a loop of links", errno.EACCES: "you may not read"}.get(error.errno or 0, problem)
    return f"{link} is a link to {os.readlink(link)}, which {problem}. Repair or remove the link."
