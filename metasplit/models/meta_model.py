"""The meta-model: all that the outer loop learns, as one vector, and the `Task`s that a method is given at it."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from metasplit.errors import MetasplitError
from metasplit.meta.algorithm import Algorithm
from metasplit.meta.carried import CarriedMoment
from metasplit.meta.rules import Envelope, Implicit
from metasplit.meta.task import Outcome, Task
from metasplit.models.backbone import Backbone
from metasplit.models.base import Model, Weights
from metasplit.models.dense import PROJECTION, Projection
from metasplit.models.given_features import HeadAlone
from metasplit.models.layout import Layout, resize_head
from metasplit.models.objective import ModelObjective, Network
from metasplit.models.projected_ridge import summed_gradient
from metasplit.models.transforms import Transforms


class Learned(NamedTuple):
    """What the outer loop learns, by name."""

    weights: Weights
    state: Weights
    """The method's own, and the inner Adam's if that is carried."""


class MetaModel:
    """For tasks of `way` classes. Its parameters are one vector: w0, the method's state, and what Adam carries."""

    def __init__(
        self,
        model: Model,
        algorithm: Algorithm,
        way: int,
        device: torch.device,
        dtype: torch.dtype,
        learn_head: bool = True,
        transforms: Transforms = Transforms(),
    ) -> None:
        """`dtype` is that of the activations."""
        self.algorithm, self.model, self.way, self.device = algorithm, model, way, device
        self._reduced, self._dtype = dtype == torch.bfloat16, model.weight_dtype(dtype)
        self._learns_head, self._test_loop = learn_head, algorithm.test_loop_at(way)
        template = model.initial_weights(way, 0)
        self.layout = Layout(template)
        w0 = self._flatten(template)
        self._state_layout, self._carried_layout = Layout(self._initial_state(w0, 0)), Layout(self._initial_carried(w0))
        self._network = Network(model, self.layout, transforms, algorithm.head)
        # A solved head has no bias, so a model's own neither adapts nor is learned.
        head, unused = (model.head, ()) if algorithm.head.takes_steps else (model.readout[:1], model.readout[1:])
        if algorithm.head_only and not head:
            remedy = "method.adapt=all, or use method=maml" if algorithm.head.takes_steps else "inner.optimizer=sgd"
            raise MetasplitError(f"This model has no separate head. Set {remedy}.")
        adapted = head if algorithm.head_only else set(template) - set(model.shared)
        self._head_only = algorithm.head_only or (bool(model.shared) and set(adapted) == set(model.head))
        # Labels are drawn afresh in every task, so at a zero head the head's expected gradient is zero: only noise.
        learned = set(template) - set(unused if learn_head else model.head)
        self._adapted, self._learned, self.head_mask = (
            None if mask is None else mask.to(device, self._dtype)
            for mask in (*map(self.layout.mask, (adapted, learned)), self.layout.mask(model.head or template))
        )
        if not algorithm.method.learns_shared_weights and (algorithm.head_only or model.shared):
            raise MetasplitError(
                f"method={algorithm.name} gives no gradient to weights that do not adapt. "
                "Use method.adapt=all and no model.shared."
            )

    @property
    def learns_nothing(self) -> bool:
        return self.model.is_frozen and not (self._learns_head or self._state_layout.size or self.carried_size)

    def with_model(self, model: Model) -> "MetaModel":
        """For a stand-in that has the same weights."""
        other = copy.copy(self)
        other.model, other._network = model, self._network._replace(model=model)
        return other

    def head_alone(self) -> "MetaModel | None":
        """What adapts and scores as this does, given the features at w0. None unless those are all that it needs."""
        model, algorithm = self.model, self.algorithm
        has_other_state = self.carried_size or (self._state_layout.size and algorithm.method.uses_inner_loop)
        if model.uses_batch_statistics or not (model.has_features and algorithm.keeps_backbone) or has_other_state:
            return None
        return MetaModel(
            HeadAlone(model), algorithm, self.way, self.device, self._dtype, True, self._network.transforms
        )

    @torch.no_grad()
    def features(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """The backbone's output at w0, before any transform."""
        w0 = self._divide(parameters.expand(len(inputs), -1))[0]
        return Backbone(self.model, self.layout, inputs, self._reduced, None).features(w0)

    def pack(self, learned: Learned, seed: int = 0) -> Tensor:
        """The parameters, from a head of any size. State that `learned` lacks starts afresh, from `seed`."""
        w0 = self._flatten(learned.weights)
        state, source = self._initial_state(w0, seed) | self._initial_carried(w0), Layout(learned.weights)
        for name in state.keys() & learned.state.keys():
            value = learned.state[name].to(w0)
            if state[name].shape == w0.shape and value.shape == (source.size,):
                value = self._flatten(source.unflatten(value))
            if value.shape != state[name].shape:
                raise MetasplitError(
                    f"The state {name!r} of method={self.algorithm.name} was learned with shape "
                    f"{tuple(value.shape)}, and now needs {tuple(state[name].shape)}. Use the way and the method.args "
                    "that it was trained with."
                )
            state[name] = value
        return torch.cat([w0, *(value.flatten() for value in state.values())])

    def unpack(self, parameters: Tensor) -> Learned:
        w0, state, carried = self._divide(parameters)
        return Learned(self.layout.unflatten(w0), state | carried)

    def learned_weights(self) -> Tensor:
        """1 at the weights that the outer loop learns, and 0 at the others and at the method's state."""
        size = self.layout.size + self._state_layout.size + self.carried_size
        mask = torch.zeros(size, dtype=self._dtype, device=self.device)
        mask[: self.layout.size] = 1 if self._learned is None else self._learned
        return mask

    def objective(self, inputs: Tensor, targets: Tensor) -> ModelObjective:
        return ModelObjective(self._network, inputs, targets, self._reduced)

    def task(
        self, parameters: Tensor, inner: ModelObjective, outer: ModelObjective, testing: bool = False
    ) -> tuple[Task, Tensor]:
        """What a method receives: the task, and w0 for each of its tasks."""
        algorithm, (w0, state, carried) = self.algorithm, self._divide(parameters.expand(len(inner.targets), -1))
        loop = self._test_loop if testing else algorithm.loop
        masks, update = (self._adapted, self._learned), self.model.inner_update()
        outer = outer.as_queries_of(inner)
        moment = CarriedMoment(carried) if carried else None
        return Task(
            inner, outer, algorithm.lam, loop, algorithm.solver, *masks, self._head_only, state, update, moment
        ), w0

    def fused_gradient(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor | None:
        """A shortcut, where there is one, to the sum of the tasks' gradients. It needs a head of w0 that is zero."""
        algorithm, length, rule = self.algorithm, self._network.transforms.length, type(self.algorithm.method)
        is_exact = rule in (Envelope, Implicit) and not algorithm.head.takes_steps
        if not (is_exact and length and isinstance(self.model, Projection)):
            return None
        x, projection = self.model.prepare(inputs), self.layout.unflatten(parameters)[PROJECTION]
        wanted = self.objective(inputs, targets).residuals(x.new_zeros(*x.shape[:2], self.way, dtype=torch.float64))
        gradient = torch.zeros_like(parameters)
        for split in algorithm.splits:
            own = summed_gradient(projection, x, wanted, split, algorithm.lam, length, rule is Envelope)
            self.layout.unflatten(gradient)[PROJECTION].add_(own, alpha=1 / len(algorithm.splits))
        return gradient

    def keeps_zero_head(self, parameters: Tensor) -> bool:
        """Whether the head is zero at these parameters and is not learned. It reads values back."""
        weights = self.layout.unflatten(parameters[: self.layout.size])
        return not (self._learns_head or any(weights[name].any() for name in self.model.head))

    def gradient_of(self, outcome: Outcome) -> Tensor:
        """Each task's gradient for w0 and the method's state."""
        if not isinstance(outcome, Outcome) or outcome.gradient.shape[1:] != (self.layout.size,):
            raise MetasplitError(
                f"method={self.algorithm.name} must return an Outcome whose gradient is shaped like w0."
            )
        gradient = outcome.gradient if self._learned is None else outcome.gradient * self._learned
        if outcome.state_gradients.keys() != self._state_layout.shapes.keys():
            raise MetasplitError(
                f"method={self.algorithm.name} has the state {list(self._state_layout.shapes)}, but returns gradients "
                f"for {list(outcome.state_gradients)}. Give Outcome.state_gradients one for each."
            )
        if outcome.state_gradients:
            gradient = torch.cat([gradient, self._state_layout.flatten(outcome.state_gradients, len(gradient))], dim=1)
        return gradient

    @property
    def carried_size(self) -> int:
        """How many of the parameters, at their end, are carried. They have no gradient."""
        return self._carried_layout.size

    def carried_on(self, moment: CarriedMoment) -> Tensor:
        """What each task would leave in those."""
        return self._carried_layout.flatten(moment.end or moment.start, len(moment.steps))

    def as_support(self, parameters: Tensor, examples: ModelObjective) -> ModelObjective:
        """Where adapting leaves the backbone as it is, that runs once, for the adaptation and the centre alike."""
        if not self.algorithm.keeps_backbone:
            return examples
        return examples.of_head(self._divide(parameters.expand(len(examples.targets), -1))[0])

    def adapt(self, parameters: Tensor, support: ModelObjective) -> Tensor:
        """Each task's weights after the method's test-time adaptation. It never sees the queries."""
        task, w0 = self.task(parameters, support, support, testing=True)
        weights = self.algorithm.method.adapt(task, w0)
        if not isinstance(weights, Tensor) or weights.shape != w0.shape:
            raise MetasplitError(f"`adapt` of method={self.algorithm.name} must return one tensor, shaped like w0.")
        return weights.detach()

    def _divide(self, parameters: Tensor) -> tuple[Tensor, Weights, Weights]:
        if not (self._state_layout.shapes or self.carried_size):
            return parameters, {}, {}
        w0, state, carried = parameters.split([self.layout.size, self._state_layout.size, self.carried_size], dim=-1)
        return w0, self._state_layout.unflatten(state), self._carried_layout.unflatten(carried)

    def _flatten(self, weights: Weights) -> Tensor:
        placed = {name: value.to(self.device, self._dtype) for name, value in weights.items()}
        return self.layout.flatten(resize_head(placed, self.model.head, self.way))

    def _initial_carried(self, w0: Tensor) -> Weights:
        return CarriedMoment.initial(w0, self.algorithm.loop)

    def _initial_state(self, w0: Tensor, seed: int) -> Weights:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            state = self.algorithm.method.initial_state(w0.clone())
        return {name: torch.as_tensor(value, dtype=w0.dtype).detach().to(w0.device) for name, value in state.items()}
