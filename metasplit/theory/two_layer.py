"""Saunshi et al., appendix C: the predictor Aᵀw, started at A = κI and w = 0, on tasks with weights ±w*.

Training changes A and w only along w*. So a model is two numbers: the scale a of A and the head b in that direction.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

from metasplit.errors import MetasplitError
from metasplit.theory.checks import require_integer, require_positive
from metasplit.theory.ridge import ridge_solve
from metasplit.theory.sampling import gram_spectra

# The δ of theorem C.3: its bound on Reptile's scale may fail this often.
FAILURE_PROBABILITY = 0.1


def flow_limit(a: np.ndarray, b: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where gradient flow on (ab − target)² ends. It conserves a² − b², and needs a > |b| (lemma C.2)."""
    conserved = a**2 - b**2
    scale = np.sqrt((conserved + np.hypot(2 * target, conserved)) / 2)
    return scale, target / scale


def reptile_rate(tasks: int) -> float:
    """The outer step τ that theorem C.3 chooses."""
    return tasks ** (-1 / 3) * math.log(2 * tasks / FAILURE_PROBABILITY) ** (-2 / 3)


def reptile_scale_bound(tasks: int, r: float = 1.0) -> float:
    """Theorem C.3's lower bound on the scale that Reptile reaches with that step."""
    return math.sqrt(r) / 2 * (tasks / math.log(2 * tasks / FAILURE_PROBABILITY)) ** (1 / 6)


def run_reptile(targets: np.ndarray, rate: float, kappa: float) -> tuple[np.ndarray, np.ndarray]:
    """The final a and b of several runs, given each task's ±r in an array of shape (tasks, runs) (lemma C.1)."""
    a, b = np.full(targets.shape[1], float(kappa)), np.zeros(targets.shape[1])
    for target in targets:
        adapted_a, adapted_b = flow_limit(a, b, target)
        a, b = a + rate * (adapted_a - a), b + rate * (adapted_b - b)
    return a, b


def reptile_scale(tasks: int, *, kappa: float = 0.1, r: float = 1.0, runs: int = 1, seed: int = 0) -> np.ndarray:
    """The scale a after Reptile has seen `tasks` random tasks, with the step of theorem C.3, for each run: (runs,)."""
    for name, value, minimum in (("tasks", tasks, 1), ("runs", runs, 1), ("seed", seed, 0)):
        require_integer(name, value, minimum)
    require_positive("kappa", kappa)
    require_positive("r", r)
    targets = np.random.default_rng(seed).choice([-r, r], size=(tasks, runs))
    return run_reptile(targets, reptile_rate(tasks), kappa)[0]


def replearn_scale(tasks: int, *, kappa: float = 0.1, r: float = 1.0) -> float:
    """The scale a after gradient flow on one shared A and a head for each task (lemma C.7). Each head is ±r/a."""
    require_integer("tasks", tasks, minimum=1)
    require_positive("kappa", kappa)
    require_positive("r", r)
    return math.sqrt((kappa**2 + math.sqrt(4 * r**2 * tasks + kappa**4)) / 2)


def integrate_replearn(targets: np.ndarray, kappa: float) -> float:
    """The same scale by integrating the flow of a and all heads, given each task's ±r."""

    def velocity(_time: float, state: np.ndarray) -> np.ndarray:
        a, heads = state[0], state[1:]
        residuals = targets - a * heads
        return np.concatenate([[heads @ residuals], a * residuals])

    # The flow leaves its start, and settles, at a rate of about ‖targets‖.
    end = 30 / np.linalg.norm(targets)
    start = np.concatenate([[kappa], np.zeros_like(targets)])
    flow = solve_ivp(velocity, (0, end), start, t_eval=[end], rtol=1e-7, atol=1e-10)
    if not flow.success:
        raise MetasplitError(f"RepLearn's gradient flow could not be integrated: {flow.message}")
    return float(flow.y[0, -1])


def fit_head(x: np.ndarray, y: np.ndarray, scale: float, kappa: float, lam: float) -> np.ndarray:
    """The predictor Aw after ridge regression of the head from zero, with w* along the first axis: (tasks, d)."""
    layer = np.full(x.shape[2], float(kappa))
    layer[0] = scale
    return layer * ridge_solve(x * layer, y, np.zeros_like(layer), lam)


class InputDraws(NamedTuple):
    """All that the risk needs of X, each of shape (draws, n), in the eigenbasis of the other columns' Gram matrix."""

    signal: np.ndarray  # the column along w*, which is standard Gaussian in any basis
    spectrum: np.ndarray  # the eigenvalues of that n × n Gram matrix

    @classmethod
    def sample(cls, draws: int, n: int, d: int, rng: np.random.Generator) -> "InputDraws":
        return cls(rng.standard_normal((draws, n)), gram_spectra(draws, d - 1, n, rng))


def head_risk(inputs: InputDraws, scale: float, kappa: float, lam: float, r: float = 1.0, noise: float = 1.0) -> float:
    """The excess risk of `fit_head`, averaged exactly over the label noise (lemma C.5).

    In this basis XA²Xᵀ + nλ is diagonal plus rank one, so Sherman-Morrison gives each λ and scale in O(n) a draw.
    """
    signal, spectrum = inputs
    inverse = 1 / (kappa**2 * spectrum + signal.shape[1] * lam)
    squares = (inverse * signal) ** 2
    unlearned = 1 / (1 + scale**2 * (inverse * signal**2).sum(axis=1))
    gain = scale**2 * unlearned
    along, across = squares.sum(axis=1), (spectrum * squares).sum(axis=1)
    bias = unlearned**2 * (1 + kappa**4 * across)
    leak = (spectrum * inverse * (inverse - 2 * gain[:, None] * squares)).sum(axis=1) + gain**2 * along * across
    return float(np.mean(r**2 * bias + noise**2 * (gain**2 * along + kappa**4 * leak)))
