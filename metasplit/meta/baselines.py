"""The standard baselines."""

import torch
from torch import Tensor

from metasplit.meta.heads import ClassMeansHead, one_hot, ridge
from metasplit.meta.method import Method
from metasplit.meta.task import Task


class ProtoNet(Method):
    """The nearest class mean, by `scale` times the squared distance (Snell et al. 2017)."""

    unused_settings = frozenset({"lam", "inner", "cg"})

    def __init__(self, scale: float = 1.0) -> None:
        self._head = ClassMeansHead(_positive("scale", scale))

    def adapt(self, task: Task, w0: Tensor) -> Tensor:
        return self._head.fit(task.inner, w0)


class R2D2(Method):
    """A ridge head with a bias, and cross-entropy on its scaled outputs (Bertinetto et al. 2019).

    The outer loop also learns the penalty and the scale, which start at `lam` and `scale`.
    """

    needs_penalty = True
    unused_settings = frozenset({"inner", "cg"})

    def __init__(self, scale: float = 10.0) -> None:
        self._scale = _positive("scale", scale)

    def initial_state(self, w0: Tensor) -> dict[str, Tensor]:
        return {"log_lam_factor": w0.new_zeros(()), "log_scale_factor": w0.new_zeros(())}

    def adapt(self, task: Task, w0: Tensor) -> Tensor:
        targets, features = one_hot(task.inner.targets, task.inner.classes, w0.dtype), task.inner.features(w0)
        features = torch.cat([features, torch.ones_like(features[..., :1])], dim=2)
        head = ridge(features, targets, task.lam * task.state["log_lam_factor"].exp())
        head = head * self._scale * task.state["log_scale_factor"].exp()[:, None, None]
        return task.inner.with_head(w0, head[..., :-1], head[..., -1])


class MetaSGD(Method):
    """MAML with a learned rate for each weight, which starts at `inner.lr` (Li et al. 2017)."""

    unused_settings = frozenset({"lam", "inner.optimizer", "cg"})

    def initial_state(self, w0: Tensor) -> dict[str, Tensor]:
        return {"rate_offsets": torch.zeros_like(w0)}

    def adapt(self, task: Task, w0: Tensor) -> Tensor:
        rates = (task.loop.lr + task.state["rate_offsets"]) * (1 if task.adapted is None else task.adapted)
        weights, count = w0, task.loop.batch
        for step in range(task.loop.steps):
            batch = task.inner.window(step * count, count) if isinstance(count, int) else task.inner
            weights = weights - rates * batch.gradient(weights)
        return weights


class Baseline(Method):
    """No episodes: a head is fitted to the features that pre-training gave (Chen et al. 2019)."""

    unused_settings = frozenset({"steps", "cg"})


def _positive(name: str, value: float) -> float:
    if not 0 < value < float("inf"):
        raise ValueError(f"{name} must be above 0")
    return value
