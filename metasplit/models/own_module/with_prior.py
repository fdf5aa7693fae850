"""`model.prior_images` for a module whose batch norms are plain ones that each run once, as ResNet-12's do."""

import functools
from collections.abc import Iterable, Iterator

from torch import Tensor

from metasplit.models.base import Weights
from metasplit.models.own_module.batch_norm import TaskBatchNorm, statistics_of
from metasplit.models.own_module.factory import Instance
from metasplit.models.own_module.inputs import InputForm
from metasplit.models.own_module.model import ModuleModel
from metasplit.models.prior import BatchStatistics, WithPrior
from metasplit.models.settings import ModelSettings

PREFIX = "prior."  # of its entries in the fixed state


class ModuleWithPrior(WithPrior, ModuleModel):
    _prefix = PREFIX

    def __init__(
        self, instance: Instance, settings: ModelSettings, form: InputForm, outputs: int | None, trained: bool
    ) -> None:
        super().__init__(instance, settings, form, outputs, trained)
        self._prior_images = settings.prior_images
        self._norms = {name: one for name, one in self._module.named_modules() if isinstance(one, TaskBatchNorm)}

    def load_fixed_state(self, state: Weights) -> None:
        self._load_prior(state, self._form.device)
        for name, layer in self._norms.items():
            layer.pooled = functools.partial(self.prior.pooled, name) if self.prior else None
        super().load_fixed_state(state)

    def _measure(self, weights: Weights, batches: Iterable[Tensor]) -> Iterator[BatchStatistics]:
        module, seen = self._bridge.copy_with(weights), dict[str, tuple[Tensor, Tensor]]()

        def note(name: str, _: object, inputs: tuple[Tensor]) -> None:
            variance, mean = statistics_of(inputs[0])
            seen[name] = mean, variance

        for name in (*self._norms, self._head_name):
            module.get_submodule(name).register_forward_pre_hook(functools.partial(note, name))
        for inputs in batches:
            module(self._standardise.stored(inputs)[0])
            feature_mean, _ = seen.pop(self._head_name)
            yield BatchStatistics(feature_mean, dict(seen))
