"""What a list says, whatever kind of file it came in."""

import re
from pathlib import Path
from typing import NamedTuple

from metasplit.data.filesystem import normalised
from metasplit.errors import MetasplitError
from metasplit.paths import describe_broken_link

FILE_KEYS = ("filename", "file", "image", "imagename", "path")
LABEL_KEYS = ("classname", "class", "label")
RARER_FILE_KEYS = ("filepath", "imagepath", "imagefile", "imageid", "img", "imgpath", "imgname", "fname")
RARER_LABEL_KEYS = ("labelname", "categoryname", "category", "wnid", "synset", "species", "classid", "target")
CLASS_NUMBER_KEYS = ("categoryid", "labelid", "classidx", "classindex", "labelidx", "labelindex")
SPLIT_KEYS = ("metasplit", "split", "subset", "set", "partition", "phase")


class Entry(NamedTuple):
    source: Path
    place: str
    """In the source: "line 3"."""
    name: str
    """The path of an image or of a class folder, as far as the list gives it."""
    label: str | None = None
    """None where the folder's name is the class."""
    is_image: bool = False
    split: str | None = None
    """Given by a file that holds all splits."""
    may_be_header: bool = False
    guessed: bool = False
    """Nothing in the list calls `label` the class: it only stands beside the file."""
    names: tuple[str, ...] = ()
    """The list that `number` counts into. Until all splits are known, `label` is the name if it counts from 0."""
    number: int = 0

    @property
    def where(self) -> str:
        return f"{self.source}, {self.place},"

    @property
    def parts(self) -> list[str]:
        return [part for part in self.name.split("/") if part not in ("", ".")]

    @property
    def class_name(self) -> str:
        """As far as the list alone can say."""
        return self.label or ("/".join(self.parts[:-1]) if self.is_image else "/".join(self.parts))


def key_of(text: str) -> str:
    """FILE_NAME, "File name" and file_names are one key."""
    key = re.sub(r"[\s_-]", "", text.lower())
    return {"classes": "class", "categories": "category"}.get(key) or re.sub(r"(?<!s)(?<!specie)s$", "", key)


def as_path(text: str) -> str:
    return normalised(text.strip()).replace("\\", "/")


def read_text(path: Path) -> str:
    try:
        text = normalised(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise MetasplitError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel, “CSV UTF-8”).") from None
    except OSError as error:
        if path.is_symlink() and not path.exists():
            raise MetasplitError(describe_broken_link(path)) from error
        raise MetasplitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if "\0" in text:
        raise MetasplitError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    if text.lstrip().lower().startswith(("<!doctype", "<html")):
        raise MetasplitError(f"{path} is a web page, not a split list. Download the raw file again.")
    if text.startswith("version https://git-lfs"):
        raise MetasplitError(f"{path} is a Git LFS pointer, not a split list. Run `git lfs pull`.")
    if not text.strip():
        raise MetasplitError(f"{path} is empty. Get the split list again.")
    return text


def short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:48]}...{text[-48:]}"
