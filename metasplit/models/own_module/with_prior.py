"""`model.prior_images` for a module whose batch norms are plain ones that each run once, as ResNet-12's do."""

import functools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from metasplit.models.base import Weights
from metasplit.models.own_module.batch_norm import TaskBatchNorm, statistics_of
from metasplit.models.own_module.factory import Instance
from metasplit.models.own_module.inputs import InputForm
from metasplit.models.own_module.model import ModuleModel
from metasplit.models.prior import BATCH, BATCHES, FEATURE_MEAN, Prior, statistics_over
from metasplit.models.settings import ModelSettings

PREFIX = "prior."  # of its entries in the fixed state


class ModuleWithPrior(ModuleModel):
    prior: Prior | None = None

    def __init__(
        self, instance: Instance, settings: ModelSettings, form: InputForm, outputs: int | None, trained: bool
    ) -> None:
        super().__init__(instance, settings, form, outputs, trained)
        self._images = settings.prior_images
        self._norms = {name: one for name, one in self._module.named_modules() if isinstance(one, TaskBatchNorm)}

    def feature_mean(self, features: Tensor) -> Tensor:
        mean = super().feature_mean(features)
        return self.prior.pooled_features(mean, features.shape[1]) if self.prior else mean

    def fixed_state(self) -> Weights:
        own = {PREFIX + name: value for name, value in self.prior.state.items()} if self.prior else {}
        return super().fixed_state() | own

    def load_fixed_state(self, state: Weights) -> None:
        device = self._form.device
        own = {name.removeprefix(PREFIX): value.to(device) for name, value in state.items() if name.startswith(PREFIX)}
        self.prior = Prior(self._images, own) if own else None
        for name, layer in self._norms.items():
            layer.pooled = functools.partial(self.prior.pooled, name) if self.prior else None
        super().load_fixed_state(state)

    @torch.no_grad()
    def complete_fixed_state(self, weights: Weights, draw: Callable[[int, int], Tensor]) -> None:
        """Measures the prior, unless a checkpoint has brought one."""
        if self.prior:
            return
        module, seen = self._bridge.copy_with(weights), defaultdict[str, list[Tensor]](list)

        def note(name: str, _: object, inputs: tuple[Tensor]) -> None:
            seen[name].append(torch.stack(statistics_of(inputs[0])))

        for name in (*self._norms, self._head_name):
            module.get_submodule(name).register_forward_pre_hook(functools.partial(note, name))
        for index in range(BATCHES):
            module(self._standardise.stored(draw(index, BATCH))[0])
        state = {FEATURE_MEAN: torch.stack(seen.pop(self._head_name))[:, 1].mean(0)}
        for name, batches in seen.items():
            variances, means = torch.stack(batches, dim=1)
            state |= statistics_over(name, means, variances)
        self.load_fixed_state({PREFIX + name: value for name, value in state.items()})
