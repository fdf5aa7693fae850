"""The standard baselines. Each is written as a user would write it, against `metasplit.meta`'s public names."""

import torch
from torch import Tensor

from metasplit.meta.method import Method
from metasplit.meta.ridge_head import ridge
from metasplit.meta.task import Objective, Task


class ProtoNet(Method):
    """The nearest class mean, by `scale` times the squared distance (Snell et al. 2017)."""

    refuses_penalty = True
    uses_solver = takes_inner_steps = False

    def __init__(self, scale: float = 1.0) -> None:
        self._scale = _positive("scale", scale)

    def adapt(self, task: Task, w0: Tensor) -> Tensor:
        members = _one_hot(task.inner, w0).mT
        means = members @ task.inner.features(w0) / members.sum(2, keepdim=True)
        # −‖φ − c‖² is 2c·φ − ‖c‖², less a term that is the same for every class.
        return task.inner.with_head(w0, 2 * self._scale * means, -self._scale * means.square().sum(2))


class R2D2(Method):
    """A ridge head with a bias, and cross-entropy on its scaled outputs (Bertinetto et al. 2019).

    The outer loop also learns the penalty and the scale, which start at `lam` and `scale`.
    """

    needs_penalty = True
    uses_solver = takes_inner_steps = False

    def __init__(self, scale: float = 10.0) -> None:
        self._scale = _positive("scale", scale)

    def initial_state(self, w0: Tensor) -> dict[str, Tensor]:
        return {"log_lam_factor": w0.new_zeros(()), "log_scale_factor": w0.new_zeros(())}

    def adapt(self, task: Task, w0: Tensor) -> Tensor:
        targets, features = _one_hot(task.inner, w0), task.inner.features(w0)
        features = torch.cat([features, torch.ones_like(features[..., :1])], dim=2)
        head = ridge(features, targets, task.lam * task.state["log_lam_factor"].exp())
        head = head * self._scale * task.state["log_scale_factor"].exp()[:, None, None]
        return task.inner.with_head(w0, head[..., :-1], head[..., -1])


class MetaSGD(Method):
    """MAML with a learned rate for each weight, which starts at `inner.lr` (Li et al. 2017)."""

    refuses_penalty = plain_sgd = True
    uses_solver = False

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

    uses_solver = trains_on_episodes = False


def _one_hot(examples: Objective, like: Tensor) -> Tensor:
    return (examples.targets[..., None] == torch.arange(examples.classes, device=like.device)).to(like.dtype)


def _positive(name: str, value: float) -> float:
    if not 0 < value < float("inf"):
        raise ValueError(f"{name} must be above 0")
    return value
