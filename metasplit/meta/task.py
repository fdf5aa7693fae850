"""What a method receives and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from metasplit.meta.carried import CarriedMoment
from metasplit.meta.settings import InnerSettings, SolverSettings
from metasplit.meta.update import Update, update

Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Curvature:
    """A symmetric matrix C for each task."""

    product: Product
    """v ↦ Cv."""
    along: Product | None = None
    """v ↦ vᵀCv, as (tasks, 1), where that costs less than a product."""

    def __call__(self, vector: Tensor) -> Tensor:
        return self.product(vector)


class Objective(Protocol):
    """The mean loss on one batch of examples, for each task."""

    @property
    def size(self) -> int:
        """Examples in each task."""

    @property
    def targets(self) -> Tensor:
        """(tasks, examples)."""

    @property
    def classes(self) -> int:
        """Rows of the head."""

    def features(self, weights: Tensor) -> Tensor:
        """The backbone's output, which is the head's input: (tasks, examples, features)."""

    def features_beside(self, queries: "Objective", weights: Tensor) -> tuple[Tensor, Tensor]:
        """The features of these examples and of their `queries`, which may be themselves, from one pass over each."""

    def head(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """The head's matrix (tasks, classes, features) and its bias (tasks, classes), if it has one."""

    def with_head(self, weights: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """`weights` with another head. No bias is a zero one."""

    def outputs(self, weights: Tensor) -> Tensor: ...

    def residuals(self, outputs: Tensor) -> Tensor:
        """y − ŷ, as (tasks, examples, outputs). A label's y is one-hot, and is centred where the features are."""

    def loss_of(self, outputs: Tensor) -> Tensor:
        """The head's loss, which for the ridge head is the squared one."""

    def model_loss(self, outputs: Tensor) -> Tensor:
        """The model's own, whatever the head."""

    def loss(self, weights: Tensor) -> Tensor:
        """(tasks,), and twice differentiable."""

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Faster than differentiating `loss`, and not differentiable."""

    def behind_zero_head(self, w0: Tensor) -> Sequence[Callable[[Tensor], tuple[Tensor, Tensor]]]:
        """Shortcuts, where there are any, to `loss_and_gradient` in the first steps from a w0 whose head is zero.

        No gradient passes such a head. So the first step needs no backward pass, and the second no forward one.
        """

    def gradient(self, weights: Tensor) -> Tensor:
        """The gradient of `loss`: differentiable if `weights` requires a gradient, and otherwise the fast one."""

    def fused_hessian(self, weights: Tensor) -> Curvature | None:
        """The Hessian, where the model has a faster way than differentiating `loss` twice."""

    def window(self, start: int, count: int) -> "Objective":
        """The objective of `count` consecutive examples, wrapping round, as a batch of their own."""

    def precise(self) -> "Objective":
        """The same objective without reduced-precision activations."""

    def of_head(self, w0: Tensor) -> "Objective":
        """The same objective for weights that differ from w0 in the head alone. Only the head's gradient is valid."""


@dataclass(frozen=True)
class Task:
    inner: Objective
    outer: Objective
    lam: float
    loop: InnerSettings
    solver: SolverSettings = field(default_factory=SolverSettings)
    adapted: Tensor | None = None
    """1 for each weight that the inner loop moves and 0 for a shared one; None if all adapt."""
    learned: Tensor | None = None
    """The same, for the weights whose outer gradient is applied."""
    head_only: bool = False
    """Whether `adapted` is the head, so that the inner loop need run the rest of the network only once."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """What the method learns besides w0, each with a leading task axis."""
    update: Update = update
    """One update of the inner loop. A model's kernels may have a faster one, which is not differentiable."""
    carried: CarriedMoment | None = None
    """With `inner.optimizer=adam-carried`. The inner loop reads and writes it, so a method need not."""
    zero_headed: Tensor | None = None
    """w0 itself, if its head is known to be zero. A method may start the inner loop from other weights."""
    is_logged: bool = True
    """If not, nothing reads the outcome's metrics."""


@dataclass(frozen=True)
class Outcome:
    gradient: Tensor
    """The outer gradient for w0, for each task."""
    weights: Tensor
    """Where the inner loop ended."""
    lowest: Tensor | None = None
    """The lowest inner objective before the last step, where the loop computed it."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Anything to log, each of shape (tasks,)."""
    state_gradients: dict[str, Tensor] = field(default_factory=dict)
    """The outer gradient for each entry of `task.state`, for each task."""
