"""The same algorithms as a competent user would write them: a module, a loop over tasks, and autograd.

It shares no arithmetic with the meta-step, so it is also the reference that the meta-step is tested against.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from metasplit.config.settings import Settings
from metasplit.data.episodes import Batch


class PlainNetwork(nn.Module):
    """Conv-4 whose head may take features of a fixed `length`, centred on those of the `support`."""

    def __init__(self, network: nn.Module, length: float | None) -> None:
        super().__init__()
        *blocks, head = network.children()
        self.blocks, self.head, self.length = nn.Sequential(*blocks), head, length

    def forward(self, x: Tensor, support: Tensor | None = None) -> Tensor:
        features = self.blocks(x)
        own_centre = support is None or self.length is None
        return self.logits(features, (features if own_centre else self.blocks(support)).mean(0))

    def logits(self, features: Tensor, centre: Tensor) -> Tensor:
        return self.head(features if self.length is None else self.length * F.normalize(features - centre))

    def beside_support(self, x: Tensor, support: int) -> Tensor:
        """The features of `x`, whose first `support` images give every batch norm its statistics."""
        for layer in self.blocks:
            if isinstance(layer, nn.BatchNorm2d):
                variance, mean = torch.var_mean(x[:support], (0, 2, 3), correction=0)
                x = F.batch_norm(x, mean, variance, layer.weight, layer.bias, eps=layer.eps)
            else:
                x = layer(x)
        return x


class PlainLoop:
    """Full-batch `train-train`, or `train-val` with its first `n1` examples in the inner loop."""

    def __init__(self, network: nn.Module, settings: Settings, n1: int) -> None:
        self.network, self.settings, self.n1 = PlainNetwork(network, settings.model.feature_length), settings, n1
        self.learner = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(network.parameters(), settings.outer.lr)

    def step(self, batch: Batch) -> None:
        for weight, gradient in zip(
            self.network.parameters(), self.split_like_weights(self.meta_gradient(batch)), strict=True
        ):
            weight.grad = gradient
        if self.settings.outer.clip:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.outer.clip)
        self.optimizer.step()

    def meta_gradient(self, batch: Batch) -> Tensor:
        rule = self.envelope if self.settings.method.rule == "envelope" else self.implicit
        gradient = torch.stack([rule(self.as_floats(x), y) for x, y in zip(*batch, strict=True)]).mean(0)
        if not self.settings.outer.learn_head:
            for head in self.split_like_weights(gradient)[-2:]:
                head.zero_()
        return gradient

    def test_losses(self, batch: Batch) -> list[float]:
        """Each task's transductive loss and, if the settings ask for it, its inductive one before that."""
        way, network = self.settings.way, self.learner
        support, losses = way * self.settings.shot, []
        for images, labels in zip(*batch, strict=True):
            x = self.as_floats(images)
            self.adapt(x[:support], labels[:support], self.settings.eval.inner_steps)
            with torch.no_grad():
                centre, queries = (
                    network.blocks(x[:support]).mean(0) if network.length else x.new_zeros(()),
                    x[support:],
                )
                features = [torch.cat([network.blocks(part) for part in queries.split(way)])]
                if self.settings.eval.batch_norm == "inductive":
                    features.insert(0, network.beside_support(x, support)[support:])
                losses += [F.cross_entropy(network.logits(one, centre), labels[support:]).item() for one in features]
        return losses

    def adapt(self, x: Tensor, y: Tensor, steps: int) -> list[Tensor]:
        self.learner.load_state_dict(self.network.state_dict())
        weights: list[Tensor] = list(self.learner.parameters())
        lam, previous = self.settings.lam, None
        for _ in range(steps):
            gradients = torch.autograd.grad(F.cross_entropy(self.learner(x), y), weights)
            with torch.no_grad():
                rate, current = self.settings.inner.lr, (parameters_to_vector(weights), _flat(gradients))
                if previous and self.settings.inner.safeguard:
                    rate = min(rate, ((current[0] - previous[0]).norm() / (current[1] - previous[1]).norm()).item())
                previous = current
                for weight, gradient, start in zip(weights, gradients, self.network.parameters(), strict=True):
                    weight.sub_(gradient, alpha=rate).add_(start, alpha=rate * lam).div_(1 + rate * lam)
        return weights

    def envelope(self, x: Tensor, y: Tensor) -> Tensor:
        adapted = self.adapt(x, y, self.settings.inner.steps)
        return self.settings.lam * (_flat(list(self.network.parameters())) - _flat(adapted)).detach()

    def implicit(self, x: Tensor, y: Tensor) -> Tensor:
        n1, softness = self.n1, 1 / (self.settings.lam + self.settings.cg.damping)
        weights = self.adapt(x[:n1], y[:n1], self.settings.inner.steps)
        target = _flat(torch.autograd.grad(F.cross_entropy(self.learner(x[n1:], x[:n1]), y[n1:]), weights))
        inner = _flat(torch.autograd.grad(F.cross_entropy(self.learner(x[:n1]), y[:n1]), weights, create_graph=True))
        return _conjugate_gradient(
            lambda v: v + softness * _flat(torch.autograd.grad(inner, weights, v, retain_graph=True)),
            target,
            self.settings.cg.steps,
        )

    def as_floats(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).contiguous().to(next(self.network.parameters()).dtype) / 255

    def split_like_weights(self, vector: Tensor) -> list[Tensor]:
        weights = list(self.network.parameters())
        return [
            part.view_as(weight)
            for part, weight in zip(vector.split([w.numel() for w in weights]), weights, strict=True)
        ]


class TorchoptLoop(PlainLoop):
    """`train-val` with the implicit gradient from torchopt."""

    def implicit(self, x: Tensor, y: Tensor) -> Tensor:
        import torchopt

        warnings.filterwarnings("ignore", category=FutureWarning, module="torchopt")

        n1, names = self.n1, [name for name, _ in self.network.named_parameters()]
        # Only this function's derivatives are used, so damping enters as a larger λ.
        lam = self.settings.lam + self.settings.cg.damping

        def loss(weights: Any, images: Tensor, labels: Tensor, support: Tensor | None = None) -> Tensor:
            named = dict(zip(names, weights, strict=True))
            return F.cross_entropy(torch.func.functional_call(self.learner, named, (images, support)), labels)

        def objective(weights: Sequence[Tensor], start: Sequence[Tensor]) -> Tensor:
            return loss(weights, x[:n1], y[:n1]) + lam / 2 * (_flat(weights) - _flat(start)).square().sum()

        solver = torchopt.linear_solve.solve_cg(maxiter=self.settings.cg.steps, rtol=0, atol=0)

        @torchopt.diff.implicit.custom_root(torch.func.grad(objective), argnums=1, solve=solver)
        def solve(weights: Sequence[Tensor], start: Sequence[Tensor]) -> tuple[Tensor, ...]:
            with torch.enable_grad():
                return tuple(w.detach().clone() for w in self.adapt(x[:n1], y[:n1], self.settings.inner.steps))

        start = tuple(self.network.parameters())
        return _flat(
            torch.autograd.grad(loss(solve(tuple(w.detach() for w in start), start), x[n1:], y[n1:], x[:n1]), start)
        )


class RidgeLoop(PlainLoop):
    """`train-val` with the ridge head, on features of a fixed length."""

    def implicit(self, x: Tensor, y: Tensor) -> Tensor:
        backbone, head = self.network.blocks, self.network.head
        n1, weights = self.n1, list(self.network.parameters())
        inner, outer = backbone(x[:n1]), backbone(x[n1:])
        length, centre = self.settings.model.feature_length or 1, inner.mean(0)
        inner, outer = (length * F.normalize(features - centre) for features in (inner, outer))
        wanted = F.one_hot(y, self.settings.way).to(x.dtype) - 1 / self.settings.way
        system = inner @ inner.T + n1 * self.settings.lam * torch.eye(n1, dtype=x.dtype, device=x.device)
        outputs = head(outer) + outer @ inner.T @ torch.linalg.solve(system, wanted[:n1] - head(inner))
        loss = (outputs - wanted[n1:]).square().sum(1).mean() / 2
        return _flat([*torch.autograd.grad(loss, weights[:-1]), torch.zeros_like(weights[-1])])  # the bias stays


def _conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    solution, residual, direction = torch.zeros_like(target), target, target
    for step in range(steps):
        applied = product(direction)
        square, curvature = residual @ residual, direction @ applied
        if curvature <= 0:
            return solution if step else target
        solution, residual = solution + square / curvature * direction, residual - square / curvature * applied
        direction = residual + residual @ residual / square * direction
    return solution


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
