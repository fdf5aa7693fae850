"""Finds the logits among whatever a module returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.models.nested import Place, pick, tensors_in


class Logits(nn.Module):
    """A module that returns only the tensor at `place`."""

    def __init__(self, module: nn.Module, place: Place) -> None:
        super().__init__()
        self.module, self.place = module, place

    def forward(self, x: Tensor) -> Tensor:
        return pick(self.module(x), self.place)


def find_logits(
    head: str, shape: tuple[int, int], outputs_at: Callable[[float], Any], may_normalise: bool = False
) -> Place:
    """`outputs_at(scale)` runs the module with a random head matrix times `scale`, and a zero bias."""
    zero, small, double = (dict(tensors_in(outputs_at(scale))) for scale in (0.0, 2**-7, 2**-6))
    shaped = [place for place, value in zero.items() if value.shape == shape and value.is_floating_point()]
    # Features may be as many as the classes, but they do not move with the head.
    moving = [place for place in shaped if not torch.equal(zero[place], double[place])] or shaped
    for place in moving:
        first, second = (small[place] - zero[place]).norm(), (double[place] - small[place]).norm()
        ignores_scale = first > 1e-3 and second < first / 20
        if (ignores_scale and not may_normalise) or (zero[place].isnan().any() and small[place].isfinite().all()):
            raise normalised_head(head)
    # A zero head gives zeros, or after log-softmax, which is harmless, negative numbers.
    places = [place for place in moving if not (zero[place] > 0).any()]
    places = [place for place in places if place[-1:] == ("logits",)] or places
    if not places:
        raise MetasplitError(
            "The model does not return the logits of model.head. Name its last nn.Linear there, and drop any softmax."
        )
    chosen = double[places[0]].log_softmax(1)
    if not all(torch.allclose(double[place].log_softmax(1), chosen, atol=1e-5) for place in places[1:]):
        named = " and ".join("".join(f"[{key!r}]" for key in place) for place in places)
        raise MetasplitError(f"The model's outputs {named} could each be the logits. Return one, or name it 'logits'.")
    return places[0]


def normalised_head(head: str) -> MetasplitError:
    return MetasplitError(
        f"The head {head!r} normalises its weights, which has no gradient at the zero head that a run starts from. "
        "Use a plain nn.Linear there. It may be given normalised features."
    )
