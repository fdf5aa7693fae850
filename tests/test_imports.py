"""A package imports only from those above it in docs/code.md."""

import ast
import re

import pytest

from tests.helpers import REPOSITORY

PACKAGE = REPOSITORY / "metasplit"
PAGE = (REPOSITORY / "docs" / "code.md").read_text(encoding="utf-8")
LAYERS = [*re.findall(r"^\| `(\w+)", PAGE, re.M), "__init__"]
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
def test_imports_point_one_way_and_hydra_stops_in_the_commands(part):
    allowed = ORDER[: ORDER.index(part.stem) + 1] + SHARED
    for path in [part] if part.is_file() else part.rglob("*.py"):
        for top, below, *_ in (f"{name}.".split(".") for name in imports_of(path)):
            assert top != "metasplit" or below in allowed, f"{path} imports metasplit.{below}"
            assert top not in ("hydra", "omegaconf") or part.stem == "commands", f"{path} imports {top}"


def test_the_reading_list_names_what_is_there():
    steps = re.findall(r"^\d\. `(\S+)`: (.*)", PAGE, re.M)
    assert len(steps) == 5
    for file, text in steps:
        source = (PACKAGE / file).read_text(encoding="utf-8")
        assert all(word in source for name in re.findall(r"`(\S+?)`", text) for word in name.split(".")), file
