"""What a method learns besides a user's parameters, while the user freezes and unfreezes those."""

import torch
from torch import Tensor, nn

from metasplit.errors import MetasplitError
from metasplit.meta.method import Method
from metasplit.models.base import Weights
from metasplit.models.layout import Layout


class MethodState:
    """A tensor with an entry for each weight covers those that are learned at first. Each frozen one gets a tensor
    of its own at once, since an optimiser must already hold that when the weight is unfrozen.
    """

    def __init__(self, method: Method, module: nn.Module, learned: Weights, initial: Weights) -> None:
        """`initial` is the state for the `learned` weights."""
        self._layout, self._names = Layout(learned), list(initial)
        self._per_weight = [name for name, value in initial.items() if value.shape == (self._layout.size,)]
        self.parameters = nn.ParameterDict({name: value.clone() for name, value in initial.items()})
        frozen = {k: v.detach() for k, v in module.named_parameters() if k not in learned and v.is_floating_point()}
        if self._per_weight and frozen:
            layout, like = Layout(dict(frozen)), initial[self._per_weight[0]]
            with torch.random.fork_rng(devices=[]):
                state = method.initial_state(layout.flatten({k: v.to(like) for k, v in frozen.items()}))
            for name in self._per_weight:
                for weight, value in layout.unflatten(state[name].detach().to(like)).items():
                    self.parameters[_key(name, weight)] = value.clone()

    def at(self, learned: Weights, shared: Weights) -> Weights:
        """The state for these weights, as a function of `parameters`. Shared weights have zeros in it."""
        state = {name: self.parameters[name] for name in self._names}
        for name in self._per_weight:
            first = self._layout.unflatten(state[name])
            parts = [self._part(name, weight, first, value) for weight, value in learned.items()]
            parts += [state[name].new_zeros(value.numel()) for value in shared.values()]
            state[name] = torch.cat(parts)
        return state

    def _part(self, name: str, weight: str, first: Weights, value: Tensor) -> Tensor:
        part = first.get(weight, self.parameters.get(_key(name, weight)))
        if part is None or part.shape != value.shape:
            raise MetasplitError(
                f"The method learns {name!r} for each weight, and {weight!r} is new or has changed its shape. Make a "
                "new MetaLearner, and give its parameters to the optimiser."
            )
        return part.flatten()


def _key(name: str, weight: str) -> str:
    return f"{name}/{weight.replace('.', '/')}"
