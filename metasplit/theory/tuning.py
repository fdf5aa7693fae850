"""Choosing a penalty numerically."""

import math
from collections.abc import Callable

from scipy.optimize import minimize_scalar


def tune_lam(objective: Callable[[float], float]) -> float:
    """The λ between 1e-4 and 1e4 that minimises `objective`, to about 1%."""
    bounds = (math.log(1e-4), math.log(1e4))
    search = minimize_scalar(lambda t: objective(math.exp(t)), bounds=bounds, method="bounded", options={"xatol": 0.01})
    return math.exp(search.x)
