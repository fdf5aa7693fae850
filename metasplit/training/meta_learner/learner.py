"""Meta-learning inside the user's own loop: their module, their loss, their optimiser, and no run folder."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metasplit.config.composition import compose, own_name
from metasplit.errors import MetasplitError
from metasplit.meta.algorithm import Algorithm, find_rule, make_algorithm, make_method
from metasplit.meta.carried import carries_moment
from metasplit.meta.heads import head_of
from metasplit.meta.splits import SplitRequest
from metasplit.meta.task import Outcome
from metasplit.models.base import Weights
from metasplit.models.bridge.switches import PLAIN_ATTENTION, PLAIN_CALLS
from metasplit.models.meta_model import Learned, MetaModel
from metasplit.training.meta_learner.balancing import balanced_positions
from metasplit.training.meta_learner.checks import Checks, Loss
from metasplit.training.meta_learner.examples import Examples, joined, refuse_regression, require_labels
from metasplit.training.meta_learner.method_state import MethodState
from metasplit.training.meta_learner.model import ModuleAsGiven, ModuleWeights
from metasplit.training.meta_learner.running_statistics import take_statistics
from metasplit.training.step import summed_gradients

logger = logging.getLogger(__name__)


class MetaLearner:
    """Gives a module the meta-gradient of any method. It replaces no layer, and leaves the buffers as they are.

    `method` is a name, a `Method` or a rule function. `lam`, `inner`, `cg` and `cv` are the keys of `train`.
    `loss(outputs, targets)` is one task's mean loss. `head` names the layer that `anil` adapts, by default the last
    `nn.Linear` to run.
    """

    def __init__(
        self,
        module: nn.Module,
        method: Any = "train-train",
        *,
        lam: float | None = None,
        inner: Mapping[str, Any] | None = None,
        cg: Mapping[str, Any] | None = None,
        cv: Mapping[str, Any] | None = None,
        loss: Loss | None = None,
        head: str | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise MetasplitError(f"MetaLearner needs an nn.Module, not a {type(module).__name__}.")
        if isinstance(loss, type):
            raise MetasplitError(f"loss is the class {loss.__name__}. Give an object of it: {loss.__name__}().")
        self.module, self._has_own_loss = module, loss is not None
        self._is_named = isinstance(method, str | Mapping)
        name = own_name(getattr(method, "__name__", type(method).__name__))
        given = {"lam": lam, "inner": inner, "cg": cg, "cv": cv}
        self._settings = compose(
            {key: value for key, value in given.items() if value is not None}
            | {"method": method if self._is_named else {"name": name, "rule": name}},
            with_data=False,
        )
        chosen = self._settings.method
        self._method = make_method(find_rule(chosen.rule) if self._is_named else method, chosen.args, chosen.name)
        if "steps" in self._method.unused_settings:
            raise MetasplitError(f"method={chosen.name} has no meta-gradient. Choose another, or use metasplit.train.")
        loop = self._algorithm().loop
        self._is_ridge = not head_of(loop).takes_steps
        if self._has_own_loss and self._is_ridge:
            raise MetasplitError("The ridge head has the squared loss, inside and out. Drop loss, or use method=r2d2.")
        if carries_moment(loop):
            raise MetasplitError("MetaLearner carries nothing between tasks. Use adam, or metasplit.train.")
        used = F.cross_entropy if loss is None else loss
        self._checks = Checks(module, None if self._is_ridge else used, self._has_own_loss, head)
        self._before_any_update: Learned | None = None
        self._is_watching = True
        with self._switches():
            model = ModuleWeights(module, head)
            meta_model, start = _MetaModel(model, self._algorithm()), model.initial_weights(0, 0)
            initial = meta_model.unpack(meta_model.pack(Learned(start, {}), torch.initial_seed())).state
            self._state = MethodState(self._method, module, start, initial)
        self.state = self._state.parameters
        """What the method learns besides the module's parameters, such as Meta-SGD's rates."""

    def parameters(self) -> Iterator[nn.Parameter]:
        """The module's, and the method's state. Give these to the optimiser."""
        yield from self.module.parameters()
        yield from self.state.parameters()

    def backward(self, x: Any, y: Any, x_val: Any = None, y_val: Any = None) -> dict[str, float]:
        """Adds the mean meta-gradient of the tasks to each `.grad`. Returns their mean "loss" and the diagnostics.

        Each argument is a tensor of (tasks, examples, ...), or a mapping or a tuple of such. A method without a split
        joins the two sets.
        """
        with self._switches():
            inputs, targets, n1 = joined(x, y, x_val, y_val)
            self._warn_if_the_state_is_left_out()
            return self._checks.with_every_tensor_found(lambda: self._backward(inputs, targets, n1))

    def adapt(self, x: Any, y: Any) -> nn.Module:
        """A copy of the module, adapted to one task's examples. Its batch norms have the running statistics of `x`."""
        with self._switches():
            inputs, targets, n1 = joined(x, y, one_task=True)
            return self._checks.with_every_tensor_found(lambda: self._adapt(inputs, targets, n1))

    def _backward(self, inputs: Examples, targets: Examples, n1: int) -> dict[str, float]:
        tasks, count = next(iter(inputs.tensors.values())).shape[:2]
        algorithm = self._algorithm((n1, count - n1))
        model = self._model(inputs, targets, n1, algorithm)
        if model.shared and not self._method.learns_shared_weights:
            raise MetasplitError(
                f"method={algorithm.name} has a gradient only for the weights that adapt, and the inputs, the targets "
                "or the loss require one too. Detach them, or use another method."
            )
        meta_model, (parameters, state) = _MetaModel(model, algorithm), self._start(model)
        positions = balanced_positions(targets, algorithm, [n1, count - n1], algorithm.split == "folds")
        totals = summed_gradients(
            meta_model, meta_model.pack(parameters), positions, model.method_targets(positions), True
        )
        gradient = meta_model.unpack(_require_finite(totals.pop("gradient")) / tasks)
        pairs = [(value, gradient.weights[name]) for name, value in (model.learned | model.outside).items()]
        pairs += [(value, meta_model.of_each_task[name] / tasks) for name, value in model.offsets.items()]
        pairs += [(value, gradient.state[name]) for name, value in state.items()]
        pairs = [(value, own.to(value, copy=True)) for value, own in pairs if value.requires_grad]
        # The graph behind the inputs may serve further calls, and goes when its tensors do.
        torch.autograd.backward([value for value, _ in pairs], [own for _, own in pairs], retain_graph=True)
        return {name: float(value) / tasks for name, value in totals.items()}

    def _adapt(self, inputs: Examples, targets: Examples, count: int) -> nn.Module:
        algorithm = self._algorithm()
        model = self._model(inputs, targets, count, algorithm)
        model.hold_shared()
        meta_model, positions = (
            _MetaModel(model, algorithm),
            balanced_positions(targets, algorithm, [count], has_folds=False),
        )
        support = meta_model.objective(positions, model.method_targets(positions))
        weights = _require_finite(meta_model.adapt(meta_model.pack(self._start(model)[0]), support))
        adapted = model.copy_with(meta_model.layout.unflatten(weights[0]))
        take_statistics(adapted, lambda: inputs.call(adapted, *(one[0].clone() for one in inputs.tensors.values())))
        return adapted

    def _model(self, inputs: Examples, targets: Examples, n1: int, algorithm: Algorithm) -> ModuleAsGiven:
        """Refuses targets that the method would misread, and a module or a loss that would give a wrong gradient."""
        labels, solves_for_labels = targets.alone, self._is_named and "inner" in self._method.unused_settings
        if solves_for_labels or self._is_ridge or not self._has_own_loss:
            if labels is None or (labels.requires_grad and self._is_ridge):
                raise MetasplitError(
                    "The default loss and the solved heads need one tensor of targets, and the ridge head gives it no "
                    "gradient. Give such a tensor, or a loss and a method with inner steps."
                )
            if not (solves_for_labels or self._is_ridge):
                refuse_regression(labels)

        def check_labels(head: str | None) -> None:
            if labels is None or not (solves_for_labels or (self._is_ridge and not labels.is_floating_point())):
                return
            classes = _MetaModel(ModuleWeights(self.module, head), algorithm).objective(labels, labels).classes
            require_labels(labels, classes, algorithm.name)
            if self._settings.method.rule == "protonet" and any(len(one.unique()) < classes for one in labels[:, :n1]):
                raise MetasplitError(f"method=protonet needs an example in x for each of the head's {classes} outputs.")

        checked = self._checks.on(inputs, targets, n1, check_labels)
        # A minimum, a solver and the safeguard all assume one fixed function.
        return ModuleAsGiven(checked, inputs, targets, algorithm.assumes_minimum or algorithm.loop.safeguard)

    def _start(self, model: ModuleAsGiven) -> tuple[Learned, Weights]:
        """What is learned, and the method's state with its graph."""
        weights = model.initial_weights(0, 0)
        state = self._state.at(model.learned, {name: weights[name] for name in weights if name not in model.learned})
        return Learned(weights, {name: value.detach() for name, value in state.items()}), state

    def _warn_if_the_state_is_left_out(self) -> None:
        """An optimiser over `module.parameters()` would quietly turn Meta-SGD into MAML."""
        if not (self.state and self._is_watching):
            return
        learned = {name: value for name, value in self.module.named_parameters() if value.requires_grad}
        now = Learned(*({k: v.detach().cpu().clone() for k, v in own.items()} for own in (learned, self.state)))
        before = self._before_any_update = self._before_any_update or now
        weights_moved, state_moved = (
            not all(torch.equal(old[name], new[name]) for name in old.keys() & new.keys())
            for old, new in zip(before, now, strict=True)
        )
        self._is_watching = not (weights_moved or state_moved)
        if weights_moved and not state_moved:
            logger.warning(
                "method=%s also learns %s, which your optimiser does not update. Give it learner.parameters().",
                self._settings.method.name,
                ", ".join(name for name in self.state if "/" not in name),
            )

    def _algorithm(self, sizes: tuple[int, int] | None = None) -> Algorithm:
        """For tasks whose two sets have these sizes or, with None, for adapting."""
        settings, method = self._settings, self._method
        kind = method.split or settings.method.split
        n1, n2 = sizes or (settings.cv.folds or 2,) * 2
        if n2 and not self._is_named and method.split is None and "split_ratio" not in method.unused_settings:
            kind = "holdout"
        if kind == "holdout" and not n2:
            raise MetasplitError(f"method={settings.method.name} splits each task. Give x_val and y_val too.")
        request = SplitRequest(1, n1 + n2, kind, n1 / (n1 + n2), settings.cv)
        return make_algorithm(method, settings.method, request, settings.lam, settings.inner, settings.cg)

    @contextlib.contextmanager
    def _switches(self) -> Iterator[None]:
        """Inner steps need gradients, and more than the 16 bits of autocast."""
        with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            stack.enter_context(PLAIN_ATTENTION)
            stack.enter_context(PLAIN_CALLS)
            yield


class _MetaModel(MetaModel):
    """Also keeps each task's own gradient for the shared weights, which the sum over the tasks would lose."""

    def __init__(self, model: ModuleWeights, algorithm: Algorithm) -> None:
        first, rows = next(iter(model.learned.values())), model.learned[model.head[0]].shape if model.head else ()
        super().__init__(model, algorithm, rows[0] if rows else 1, first.device, model.dtype)
        self.of_each_task: Weights = {}

    def gradient_of(self, outcome: Outcome) -> Tensor:
        gradient = super().gradient_of(outcome)
        for name in self.model.shared:
            own = self.layout.unflatten(outcome.gradient.detach())[name] / len(self.algorithm.splits)
            self.of_each_task[name] = own + self.of_each_task.get(name, 0)
        return gradient


def _require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise MetasplitError("The inner loop diverged, or the examples are not finite. Lower inner.lr, or check them.")
    return values
