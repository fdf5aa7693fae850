"""`model=timm`: any of timm's models, with the head, mean and deviation that its own configuration gives."""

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
    if not isinstance(name := settings.args.get("model_name"), str):
        raise MetasplitError("model=timm needs model.args.model_name, such as resnet18.a1_in1k.")
    import timm

    arguments = {"pretrained": is_pretrained(settings), "in_chans": channels}
    if "pretrained" not in settings.args and not arguments["pretrained"]:
        logger.warning("%s starts from random weights. model.args.pretrained=true downloads trained ones.", name)
    known = timm.get_pretrained_cfg(name.partition(".")[0])
    arguments |= ({"img_size": size} if known and known.fixed_input_size else {}) | settings.args
    return {"name": arguments.pop("model_name")} | arguments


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
