"""Gives a head to a backbone that has none."""

import logging

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.calling import Caller
from metasplit.models.module_state import ModuleState
from metasplit.models.naming import describe_failed, first_line

PREFIX = "backbone."

logger = logging.getLogger(__name__)


class WithHead(nn.Module):
    """Maps of features are flattened."""

    def __init__(self, backbone: nn.Module, features: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.utils.skip_init(nn.Linear, features, 2)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x).flatten(1))


def with_head(backbone: nn.Module, images: Tensor) -> nn.Module:
    given: dict[str, Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda _, __, result, name=name: given.update({name: result}))
        for name, layer in backbone.named_modules()
        if type(layer) is nn.Linear
    ]
    try:
        with torch.no_grad(), Caller(ModuleState(backbone)).lent({}):
            features = backbone(images.clone())
    except Exception as error:
        raise fails_on_images(backbone, error, images) from error
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(images):
        raise MetasplitError(
            "Without model.head the model is a backbone, which must return one tensor with each image's features. "
            "Return that, or name its last nn.Linear in model.head."
        )
    if last := next((name for name, result in given.items() if result is features), None):
        logger.warning("The outputs of %r are taken as features. If it is a classifier, set model.head=%s.", last, last)
    return WithHead(backbone, features[0].numel()).to(images.device, images.dtype).eval()


def fails_on_images(module: nn.Module, error: BaseException, images: Tensor) -> MetasplitError:
    return MetasplitError(
        f"{describe_failed(module, error)} fails on images of shape {tuple(images.shape[1:])}: {first_line(error)} "
        "Check data.size and data.channels."
    )
