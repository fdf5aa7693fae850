"""Why weights may have seen the classes that they are scored on, where that cannot be checked."""

import enum
import re
from collections.abc import Iterator, Mapping
from typing import Any

from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.models.pretrained import is_pretrained
from metasplit.models.settings import ModelSettings
from metasplit.runs.seen_classes import Seen

WEIGHTS_FILES = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".safetensors", ".npz", ".pkl")
NOT_IN_IMAGENET = ("glyphs", "omniglot")
OVERLAPS = {
    "mini-imagenet": "which holds miniImageNet's test classes",
    "tiered-imagenet": "which holds tieredImageNet's test classes",
    "cifar-fs": "which has photographs of many of CIFAR-FS's test classes",
}
ANYONES_MODEL = re.compile(r"local-dir:|hf[-_]hub:(?!timm/)", re.IGNORECASE)
NAMES_IMAGENET = re.compile(r"imagenet|(?<![a-z])in\d+k", re.IGNORECASE)


class Leak(enum.StrEnum):
    """As `possible_leaks` has it in a record, and as a report words it."""

    IMAGENET = "weights pretrained on ImageNet"
    OTHER_DATA = "weights trained on classes that were not recorded"
    FILE = "weights from a file whose classes are not known"
    CODE = "weights that the model's code loads or keeps"
    ENCODER = "an encoder trained on pictures that are not known"
    COPIES = "weights adapted to copies of their queries"


def possible_leaks(seen: Seen, settings: Settings, episodes: EpisodeSource) -> dict[Leak, str | None]:
    """Each with its warning, unless the data gives that."""
    if not settings.data.has_classes:
        return {}
    leaks: dict[Leak, str | None] = {}
    if episodes.is_encoded:
        leaks[Leak.ENCODER] = (
            "The encoder may have been trained on pictures of these classes, with or without their labels. Its scores "
            "cannot be compared with those of a network trained from scratch."
        )
    if "imagenet" in seen.outside and settings.data.name not in NOT_IN_IMAGENET:
        leaks[Leak.IMAGENET] = _imagenet_warning(settings.model, settings.data.name)
    if set(seen.unrecorded) - {episodes.fingerprint}:
        leaks[Leak.OTHER_DATA] = (
            "These weights were trained on other data or other splits, whose classes cannot be compared with these."
        )
    sources = {"file": (Leak.FILE, "from a file"), "code": (Leak.CODE, "that its code loads or keeps")}
    for leak, source in (sources[kind] for kind in sources if kind in seen.outside):
        leaks[leak] = f"The model began with weights {source}, which may have been trained on these classes."
    return leaks | ({Leak.COPIES: None} if episodes.scores_copies else {})


def weights_from_outside(model: ModelSettings) -> tuple[str, ...]:
    """The kinds that its settings show, as `Seen.outside` has them."""
    # Such a model may have been trained on anything, and most began with ImageNet too.
    is_anyones = is_pretrained(model) and ANYONES_MODEL.match(str(model.args.get("model_name")))
    has_file = is_anyones or any(text.lower().endswith(WEIGHTS_FILES) for text in _texts(model.args))
    return ("imagenet",) * is_pretrained(model) + ("file",) * bool(has_file)


def _imagenet_warning(model: ModelSettings, data: str) -> str:
    if data not in OVERLAPS or not is_pretrained(model):
        return "The model's pretrained weights have probably seen ImageNet, which may hold these classes."
    is_certain = NAMES_IMAGENET.search(str(model.args)) or str(model._target_).startswith("torchvision.models.")
    return (
        f"The model's pretrained weights have{' probably' * (not is_certain)} seen ImageNet, {OVERLAPS[data]}. "
        "Its scores are not those of new classes, and cannot be compared with published few-shot figures."
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
