"""`shipped:NAME`: the exports that come with the package."""

from pathlib import Path

from metasplit.errors import MetasplitError

PREFIX, CARD = "shipped:", "card.json"
SHIPPED = Path(__file__).parent.parent / "shipped"


def shipped_names() -> list[str]:
    return sorted(card.parent.name for card in SHIPPED.glob(f"*/{CARD}"))


def shipped_folder(path: str | Path) -> Path | None:
    """None for any other path."""
    if not str(path).startswith(PREFIX):
        return None
    if (name := str(path).removeprefix(PREFIX)) not in shipped_names():
        raise MetasplitError(f"There is no {path}. Choose from {', '.join(PREFIX + one for one in shipped_names())}.")
    return SHIPPED / name
