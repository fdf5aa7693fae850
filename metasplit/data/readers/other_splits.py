"""Makes sure that no split of the classes is passed over in silence, whether it lies under the root or beside it.

What is found here never changes how the data is read. It can only stop the run, which data.look_beside=false prevents.
"""

import contextlib
import enum
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from metasplit.data.filesystem import normalised, subfolders, walk
from metasplit.data.images import is_image
from metasplit.data.readers import places
from metasplit.data.readers.lists import LARGEST, listings, splits_classes
from metasplit.data.readers.places import LIST_SUFFIXES, MANY, SPLIT_OF, USUAL_NAMES, documents
from metasplit.data.readers.tables import SPLIT_KEYS, read_records
from metasplit.data.remarks import remark
from metasplit.data.rows import Source
from metasplit.data.store import MANIFEST
from metasplit.errors import MetasplitError

CODE = (".py", ".m", ".lua")
TEXT = (*LIST_SUFFIXES, *CODE, ".yaml", ".yml", ".toml", ".ini", ".cfg", ".xml", ".dat", "")
BINARY = (*places.ARRAY_SUFFIXES, ".mat", ".xlsx", ".xls", ".ods", ".pt", ".pth", ".parquet", ".h5", ".hdf5", ".plk")
PACKED, PROSE = (".gz", ".zip", ".tgz", ".tar"), (".md", ".rst", ".pdf", ".docx")
DOCUMENTS = (*TEXT, *BINARY, *PACKED, *PROSE)
OTHER_SIDES = ("seen", "unseen", "known", "unknown", "source", "target", "heldout", "holdout")
SIDE = re.compile(rf"({'|'.join((*SPLIT_OF, *OTHER_SIDES))}|fold\d+)(?:classes|set|list)?")
GLANCE = 1 << 20  # characters
SHORT = 1 << 12
FLAGS = {"0", "1", "true", "false", "yes", "no"}
SPLIT_WORDS = (*SPLIT_OF, *OTHER_SIDES, "fold")
CELL_ENDS = re.compile(r"""[\n\t,;:=<>/\\"'()\[\]{}]""")
PATH_ENDS = re.compile(r"[\n\t,;/\\]| +\d+$", re.MULTILINE)
FOR_LISTS = re.compile(
    "((split|(file)?list|meta(data)?|annotation|label|protocol|fold|partition|imageset|fewshot|classe?"
    f"|{'|'.join(SPLIT_OF)})s?)+"
)
# A store's manifest, a run's files and the output of `predict` name classes and splits too.
OUR_OWN = re.compile('"format_version"|^path,label,confidence')

Classes = Mapping[str, Collection[str]]


class Distance(enum.IntEnum):
    """Of a file from the root. The further off it lies, the more it takes to count as a split of these classes."""

    UNDER = 0
    NEAR = 1
    FAR = 2


def check_under(root: Path, classes: Classes, is_random: bool, source: Source) -> None:
    search = _Search(root, classes)
    for folder in places.list_folders(root):
        if not is_random:
            for file, _ in _contrary(folder, classes, source.files):
                remark("%s gives another split, which is not used. To use it, give it as data.lists.", file)
        elif path := next(search.splits_in(folder, Distance.UNDER, source.files if source.is_packed else ()), None):
            raise _stop(path, "the classes would be split at random")


def check_beside(root: Path, classes: Classes, is_random: bool) -> None:
    """Where the data brought its own split, only one that contradicts it counts."""
    search, path = _Search(root, classes), None
    for folder in _folders_beside(root):
        is_near = folder == root.parent or (folder.parent == root.parent and "split" in folder.name.lower())
        with contextlib.suppress(MetasplitError, OSError):  # a neighbour that cannot be read is not ours
            if is_random:
                path = next(search.splits_in(folder, Distance.NEAR if is_near else Distance.FAR, [root]), None)
            else:
                path = next((file for file, has_all in _contrary(folder, classes, ()) if has_all), None)
        if path:
            instead = "the classes would be split at random" if is_random else "the root has another"
            raise _stop(path, f"it lies outside data.root, and {instead}")


def _stop(path: Path, instead: str) -> MetasplitError:
    if path.suffix.lower() in LIST_SUFFIXES:
        follow = "Give it as data.lists"
    elif path.is_dir() and places.holds_few_shot_splits(path):
        follow = f"Give {path} as data.root"
    else:
        follow = "Write it as train.txt, val.txt and test.txt at data.lists"
    return MetasplitError(
        f"{path} looks like a split of these classes, but {instead}. {follow} to follow it, or set "
        "data.look_beside=false to do without it."
    )


def _contrary(folder: Path, classes: Classes, read: Collection[Path]) -> Iterator[tuple[Path, bool]]:
    """Lists that put a class into another split, and whether they have just these classes."""
    taken = {name: split for split, own in classes.items() for name in own}
    for listed in filter(splits_classes, listings([folder], None, skip=read)):
        given = {entry.class_name: entry.split for entry in listed if not entry.may_be_header}
        differs = any(taken.get(name, split) != split for name, split in given.items())
        if differs and not OUR_OWN.search(_text(listed[0].source, GLANCE)):
            yield listed[0].source, given.keys() == taken.keys()


def _folders_beside(root: Path) -> Iterator[Path]:
    """The root may lie in a home folder, so only its siblings, and folders that are named for lists, are entered."""

    def has_no_data(folder: Path) -> bool:  # the lists of a neighbour that has images are about those
        return not any(is_image(entry.name) for entry in itertools.islice(walk(folder), 2 * MANY))

    def within(folder: Path, depth: int, all_count: bool) -> Iterator[Path]:
        yield folder
        with contextlib.suppress(MetasplitError):
            inner = [path for path in subfolders(folder) if not root.is_relative_to(path)] if depth else []
            named = [path for path in inner if FOR_LISTS.fullmatch("".join(_words(path.name)).rstrip("0123456789"))]
            others = [path for path in inner[: MANY * all_count] if path not in named and has_no_data(path)]
            for path in [*named[:MANY], *others]:
                yield from within(path, depth - 1, all_count=bool(re.search("split|list", path.name.lower())))

    for above in root.parents[:2]:
        yield from within(above, 3, all_count=above == root.parent)


class _Search:
    """For anything that looks like a split of the classes, in whatever form."""

    def __init__(self, root: Path, classes: Classes) -> None:
        self._root = root
        self._names = {_loosely(part): part for own in classes.values() for name in own for part in name.split("/")}
        self._count = len(self._names)
        self._names |= {_loosely(name): name.split("/")[-1] for own in classes.values() for name in own}

    def splits_in(self, folder: Path, distance: Distance, data: Collection[Path]) -> Iterator[Path]:
        files = [] if (folder / MANIFEST).exists() else documents(folder, DOCUMENTS)
        if distance and places.holds_few_shot_splits(folder):  # the root is one of them, or they link into it
            inner = [subfolders(split) for split in subfolders(folder) if split.name.lower() in SPLIT_OF]
            if any(path.resolve().is_relative_to(self._root.resolve()) for path in itertools.chain(*inner)):
                yield folder
        if folder.name.lower() in USUAL_NAMES and files[1:] and {_loosely(f.stem) for f in files} < self._names.keys():
            yield folder  # it has a file for each of its classes
        for file in files:
            is_prose = _words(file.stem)[:1] in (["readme"], ["license"], ["licence"])
            if not (file in data or is_prose) and self._is_split(file, files, distance):
                yield file

    def _is_split(self, file: Path, neighbours: Sequence[Path], distance: Distance) -> bool:
        suffix, folder = file.suffix.lower(), file.parent.name.lower()
        words = [] if suffix in CODE else _words(file.stem)  # train.py is no split, unless its text is one
        sides = _sides(words) - {"source", "target"} or ({folder} & USUAL_NAMES if suffix in LIST_SUFFIXES else set())
        says_split = bool(
            (words and {"split", "splits", "partition"} & {*words, folder}) or (sides and "classes" in words)
        )
        is_plain = distance == Distance.UNDER and bool(words) and file.stem.lower() in USUAL_NAMES
        if suffix in TEXT:
            verdict = self._by_content(file, distance, bool(sides), says_split)
            return verdict if verdict is not None else distance < Distance.FAR and (says_split or is_plain)
        if suffix in BINARY:
            others = (_sides(_words(other.stem)) - sides for other in neighbours if other.suffix == file.suffix)
            is_paired = distance == Distance.UNDER and bool(sides) and any(others)
            return distance < Distance.FAR and (says_split or is_plain or is_paired)
        # splits.zip and train.csv.gz count, but not train.zip, which holds images.
        is_packed_list = bool(sides) and Path(file.stem).suffix.lower() in LIST_SUFFIXES
        return distance <= (Distance.NEAR if suffix in PACKED else Distance.UNDER) and (says_split or is_packed_list)

    def _by_content(self, file: Path, distance: Distance, is_one_side: bool, says_split: bool) -> bool | None:
        """None if the text does not show."""
        start = _text(file, GLANCE)
        # Classes that are only numbers would match the lists of any data set further off.
        if OUR_OWN.search(start) or (distance == Distance.FAR and all(map(str.isdigit, self._names))):
            return False
        # The neighbours are looked at on every run and may be large, so most get only this glance.
        words = set(_tokens(start))
        has_sides = len(start) < SHORT or words & {*SPLIT_WORDS, "split", "subset", "partition"} - {"target"}
        if not (is_one_side or says_split or has_sides):
            return None
        if len(start) < SHORT or any(key in words or words >= set(_tokens(name)) for key, name in self._names.items()):
            text, columns = _text(file, LARGEST), _columns(file)
            cells = CELL_ENDS.split(text)
        else:
            text, columns, cells = start, {}, []
        if len(_sides(list(columns))) > 1:  # a column for each split is read downwards
            cells = [cell for key, column in columns.items() for cell in (key, *column)]
        # Numbers are too common to count as classes, unless they stand alone on a line or in quotes.
        runs = self._runs(cells, {line.strip() for line in text.splitlines()} | set(re.findall(r'"(\d+)"', text)))
        named = set().union(*(classes for _, classes in runs))
        verdict = self._by_columns(columns)
        if verdict is None and _shares_out([run for run in runs[1:] if run[1]]):
            return True
        has_every_class = "/" in text and len(named) >= self._count and (is_one_side or len(runs) > 2)
        if verdict is False or (verdict is None and (has_every_class or (says_split and self._flags_images(text)))):
            if distance == Distance.UNDER:
                remark("%s divides the images of each class, not the classes, so it is no few-shot split.", file)
            return False
        if verdict or len(named) > 1:
            return verdict or says_split or (is_one_side and len(named) < self._count)
        if is_one_side and not self._images.isdisjoint(map(str.strip, PATH_ENDS.split(text))):
            return True
        return (distance < Distance.FAR and self._numbers_classes(text, is_one_side)) or None

    @functools.cached_property
    def _images(self) -> set[str]:
        return {entry.name for entry in walk(self._root) if is_image(entry.name)}

    def _runs(self, cells: Sequence[str], numbers: Collection[str]) -> list[tuple[set[str], set[str]]]:
        """The classes before the first key such as `train_ids` or TEST_BIRDS, then each such key's side and classes."""

        @functools.cache
        def meaning(cell: str) -> tuple[set[str], set[str]]:
            text = cell.strip(" -*#\r")
            words = [text] if _loosely(text) in self._names else text.split()
            keys = [_loosely(word) for word in words if not _loosely(word).isdigit() or word in numbers]
            others = [word for word in words if len(word) < 40 and _loosely(word) not in self._names]
            sides = _sides([part for word in others[:2] for part in _words(word)])
            return sides, {self._names[key] for key in keys if key in self._names}

        runs: list[tuple[set[str], set[str]]] = [(set(), set())]
        for sides, classes in map(meaning, cells):
            runs += [(sides, set())] if sides else []
            runs[-1][1].update(classes)
        return runs

    def _by_columns(self, columns: Mapping[str, Sequence[str]]) -> bool | None:
        """Whether a column such as `fold` or `is_novel` has sides with no class in common. None if there is none."""

        @functools.cache
        def class_of(cell: str) -> str:
            return self._names.get(_loosely(cell)) or self._names.get(_loosely(Path(cell).parent.name), "")

        verdicts = []
        for key, cells in columns.items():
            values = {cell.lower() for cell in cells}
            is_headed = key in (*SPLIT_KEYS, "fold") or (values <= FLAGS and SIDE.search(key))
            if len(values) > 1 and (is_headed or len(_sides(list(values))) > 1):
                others = (list(map(class_of, other)) for other in columns.values() if other is not cells)
                labels = max(others, key=lambda found: sum(map(bool, found)), default=[])
                sides: dict[str, set[str]] = defaultdict(set)
                for label, cell in zip(labels, cells, strict=False):
                    sides[cell] |= {label} - {""}
                own = list(filter(None, sides.values()))[:MANY]
                verdicts += [any(set.isdisjoint(*pair) for pair in itertools.combinations(own, 2))] if own[1:] else []
        return any(verdicts) if verdicts else None

    def _flags_images(self, text: str) -> bool:
        """As CUB's train_test_split.txt does: an image's number, then 0 or 1."""
        rows = [line.split() for line in text.splitlines() if line.strip()]
        return len(rows) > 2 * self._count and all(len(row) == 2 and row[1] in ("0", "1") for row in rows)

    def _numbers_classes(self, text: str, is_one_side: bool) -> bool:
        """Whether it holds only the names of splits and, once each, numbers that could count into the classes."""
        words = re.findall(r"[\w.]+", text[: 100 * self._count + 1000])
        splits = {places.split_named(word) for word in words if not word.isdecimal()}
        numbers = [int(word[:20]) for word in words if word.isdecimal()]
        if None in splits or len(set(numbers)) < len(numbers) or max(numbers, default=0) > self._count:
            return False
        return len(numbers) > 1 if is_one_side else len(splits) > 1 and len(numbers) > max(3, self._count // 2)


def _shares_out(runs: Sequence[tuple[set[str], set[str]]]) -> bool:
    """Scores, and lists of each class's images, have the same classes on every side. Several folds may have too."""
    by_side: dict[frozenset[str], set[str]] = defaultdict(set)
    for sides, classes in runs:
        by_side[frozenset(sides)] |= classes
    pairs = ((first, second) for (_, first), (_, second) in itertools.pairwise(runs) if len(first) > 1 < len(second))
    return len(set(map(frozenset, by_side.values()))) > 1 or any(first.isdisjoint(second) for first, second in pairs)


def _columns(file: Path) -> dict[str, list[str]]:
    with contextlib.suppress(MetasplitError, OSError):
        if file.suffix.lower() in LIST_SUFFIXES and file.stat().st_size < LARGEST:
            records = read_records(file, SPLIT_WORDS)
            keys = dict.fromkeys(key for record in records for key in record.fields)
            return {key: [record.fields.get(key, "") for record in records] for key in itertools.islice(keys, MANY)}
    return {}


def _loosely(name: str) -> str:
    """001.Black_footed_Albatross and "black-footed albatross" are one class."""
    return re.sub(r"^\d+[._ ]+(?=\D)|[\W_]+", "", name).casefold() or name.strip() or " "


def _words(text: str) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return re.findall(r"fold\d+|[a-z]+", re.sub(r"(?<=fold).(?=\d)|(?<=h[eo]ld).(?=out)", "", text))


def _tokens(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


def _sides(words: Sequence[str]) -> set[str]:
    return {SPLIT_OF.get(match[1], match[1]) for word in words if (match := SIDE.fullmatch(word))}


def _text(file: Path, most: int) -> str:
    """To look into a file of any encoding."""
    with contextlib.suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as stream:
        return normalised(stream.read(most)).replace("\0", "")
    return ""
