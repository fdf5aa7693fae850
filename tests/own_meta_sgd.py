"""Meta-SGD (Li et al. 2017), as a user would write it."""

import torch

from metasplit.meta import Method


class MetaSGD(Method):
    split = "holdout"
    uses_solver = False

    def __init__(self, rate=0.1, steps=1):
        self.rate, self.steps = rate, steps

    def initial_state(self, w0):
        return {"rates": torch.full_like(w0, self.rate)}

    def adapt(self, task, w0):
        weights = w0
        for _ in range(self.steps):
            weights = weights - task.state["rates"] * task.inner.gradient(weights)
        return weights
