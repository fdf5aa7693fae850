"""A package imports only from those before it."""

import ast

import pytest

from tests.helpers import REPOSITORY

PACKAGE = REPOSITORY / "metasplit"
LAYERS = [
    *("meta", "models", "data", "runtime", "config", "runs", "scoring", "training", "analysis", "theory"),
    *("learn2learn", "api", "benchmark", "commands", "__init__"),
]
SHARED = sorted(path.stem for path in PACKAGE.glob("*.py") if path.stem not in LAYERS)
ORDER = [*SHARED, *LAYERS]
PARTS = sorted(path for path in PACKAGE.iterdir() if path.suffix == ".py" or any(path.rglob("*.py")))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", PARTS, ids=lambda path: path.name)
def test_imports_point_one_way(part):
    allowed = ORDER[: ORDER.index(part.stem) + 1] + SHARED
    for path in [part] if part.is_file() else part.rglob("*.py"):
        for top, below, *_ in (f"{name}.".split(".") for name in imports_of(path)):
            assert top != "metasplit" or below in allowed, f"{path} imports metasplit.{below}"
