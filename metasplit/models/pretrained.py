"""What the settings say of weights that were trained elsewhere, and so of classes that are not new to them."""

import re

from metasplit.models.settings import ModelSettings

OVERLAPS = {
    "mini-imagenet": "which holds miniImageNet's test classes",
    "tiered-imagenet": "which holds tieredImageNet's test classes",
    "cifar-fs": "which has photographs of many of CIFAR-FS's test classes",
}
SEEN_IMAGENET = "seen ImageNet"  # the report finds the warning by these words
NAMES_IMAGENET = re.compile(r"imagenet|(?<![a-z])in\d+k", re.IGNORECASE)


def is_pretrained(settings: ModelSettings) -> bool:
    """By timm's and torchvision's keywords. For `model=timm`, a name with a tag or a source names trained weights."""
    args = settings.args
    is_tagged = settings.is_built_in("timm") and bool(re.search("[.:]", str(args.get("model_name"))))
    return bool(args.get("pretrained", is_tagged) or isinstance(args.get("weights"), str))


def overlap_warnings(settings: ModelSettings, data: str) -> list[str]:
    if data not in OVERLAPS or not is_pretrained(settings):
        return []
    is_certain = NAMES_IMAGENET.search(str(settings.args)) or str(settings._target_).startswith("torchvision.models.")
    return [
        f"The model's pretrained weights have{' probably' * (not is_certain)} {SEEN_IMAGENET}, {OVERLAPS[data]}. "
        "Its scores are not those of new classes, and cannot be compared with published few-shot figures."
    ]
