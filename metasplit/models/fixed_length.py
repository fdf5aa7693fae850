"""`model.feature_length`: features less the support's mean, each then scaled to one length."""

import torch
from torch import Tensor, nn

EPSILON = 1e-12  # under the root, so that a feature equal to the mean has a gradient


def at_length(features: Tensor, centre: Tensor, length: float) -> Tensor:
    centred = features - centre
    return centred * (length * (centred.square().sum(-1, keepdim=True) + EPSILON).rsqrt())


def insert_before(head: str, module: nn.Module, centre: Tensor, length: float) -> None:
    """The same function for one task, in PyTorch's own layers, so that a saved classifier loads without metasplit."""
    size = len(centre)
    shift, scale = nn.BatchNorm1d(size, affine=False).to(centre), nn.RMSNorm(size, EPSILON / size).to(centre)
    shift.running_mean, shift.running_var = centre.clone(), torch.full_like(centre, 1 - shift.eps)
    nn.init.constant_(scale.weight, length / size**0.5)
    # Whatever wraps the model puts the same prefix on every name.
    path = min(
        (name for name, _ in module.named_modules(remove_duplicate=False) if f".{name}".endswith(f".{head}")), key=len
    )
    layer = module.get_submodule(path)
    for name in [name for name, other in module.named_modules(remove_duplicate=False) if other is layer]:
        if module.get_submodule(name) is layer:  # two names may lead through one container
            module.set_submodule(name, nn.Sequential(shift, scale, layer))
