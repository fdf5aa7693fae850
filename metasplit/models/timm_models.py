"""`model=timm`: any of timm's models, with the head, size, mean and deviation that its own configuration gives."""

import contextlib
import itertools
import logging
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.error import URLError

from torch import nn

from metasplit.errors import MetasplitError
from metasplit.models.bridge.naming import first_line
from metasplit.models.pretrained import is_pretrained
from metasplit.models.settings import ModelSettings

logger = logging.getLogger(__name__)


def create_timm_model(name: str, **arguments: Any) -> nn.Module:
    """`timm.create_model`, with short errors."""
    import timm  # slow to import

    with _short_errors(name):
        return timm.create_model(name, **arguments)


@contextlib.contextmanager
def _short_errors(name: str) -> Iterator[None]:
    hub, lines = logging.getLogger("huggingface_hub.utils._http"), itertools.count()

    def is_first(_: logging.LogRecord) -> bool:  # without a network, the Hub logs two dozen lines of retries
        return next(lines) == 0

    hub.addFilter(is_first)
    try:
        yield
    except Exception as error:
        if isinstance(error, URLError) or type(error).__module__.startswith(("huggingface_hub", "http")):
            raise MetasplitError(
                f"The weights of {name} are not cached, and cannot be downloaded. Check the name and the network. "
                "`metasplit predict run=shipped:mini-fast` needs no download."
            ) from error
        raise MetasplitError(f"timm cannot make {name}: {first_line(error)} Check its name and settings.") from error
    finally:
        hub.removeFilter(is_first)


def timm_arguments(settings: ModelSettings, channels: int, size: int) -> dict[str, Any]:
    """For `create_timm_model`."""
    arguments = dict(settings.args)
    if not isinstance(name := arguments.pop("model_name", None), str):
        raise MetasplitError("model=timm needs model.args.model_name, such as resnet18.a1_in1k.")
    if "pretrained" not in arguments and not is_pretrained(settings):
        logger.warning("%s starts from random weights. model.args.pretrained=true downloads trained ones.", name)
    # A saved model that is told to take any size keeps its own position embedding.
    is_resized = _configuration(settings)["fixed_input_size"] and not (
        ":" in name and arguments.get("dynamic_img_size")
    )
    usual = {"name": name, "pretrained": is_pretrained(settings), "in_chans": channels}
    return usual | ({"img_size": size} if is_resized else {}) | arguments


def pretrained_size(settings: ModelSettings) -> int | None:
    """The side of the pictures that a pretrained timm model was trained on, or is made for. None for any other."""
    if not (settings.is_built_in("timm") and "model_name" in settings.args and is_pretrained(settings)):
        return None
    size = settings.args.get("img_size") or _configuration(settings)["input_size"][1:]
    return max(size) if isinstance(size, list | tuple) else size


def pretrained_crop(settings: ModelSettings) -> float | None:
    """As `data.crop`. None for a model that is scored on the whole picture."""
    configuration = _configuration(settings)
    return min(configuration["crop_pct"], 1) if configuration["crop_mode"] == "center" else None


def _configuration(settings: ModelSettings) -> dict[str, Any]:
    """timm's `pretrained_cfg`, without making the model."""
    from timm.models import resolve_model_input_args  # slow to import

    name, keys = str(settings.args["model_name"]), ("pretrained_cfg", "pretrained_cfg_overlay", "cache_dir")
    with _short_errors(name):
        return resolve_model_input_args(name, **{key: settings.args.get(key) for key in keys})["pretrained_cfg"]


def completed(settings: ModelSettings, module: Any, channels: int) -> ModelSettings:
    """With what the user left unset. A classifier that is not one `nn.Linear` is taken off the module."""
    classifier, unset = module.get_classifier(), ModelSettings()
    head = settings.head
    if head is None and type(classifier) is nn.Linear:
        head = next(name for name, layer in module.named_modules() if layer is classifier)
    elif head is None:
        module.reset_classifier(0)
    scales: dict[str, Any] = {}
    for key in ("mean", "std"):
        own = module.pretrained_cfg.get(key)
        if own and getattr(settings, key) == getattr(unset, key):
            scales[key] = tuple(own) if len(own) == channels else (statistics.fmean(own),)
    return replace(settings, head=head, **scales)
