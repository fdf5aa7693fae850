"""What the settings say of weights that were trained elsewhere."""

import re

from metasplit.models.settings import ModelSettings


def is_pretrained(settings: ModelSettings) -> bool:
    """By timm's and torchvision's keywords. For `model=timm`, a name with a tag or a source names trained weights."""
    args = settings.args
    is_tagged = settings.is_built_in("timm") and bool(re.search("[.:]", str(args.get("model_name"))))
    return bool(args.get("pretrained", is_tagged) or isinstance(args.get("weights"), str))
