"""Progress bars on standard error, which TQDM_DISABLE=1 turns off."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(items: Iterable[Any] | None = None, *, quiet: bool = False, **options: Any) -> "tqdm[Any]":
    # tqdm reads the variable only at import, and only as a default that `disable=False` would override.
    unwanted = os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")
    return tqdm(items, disable=quiet or unwanted, **options)
