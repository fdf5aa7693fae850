"""What `inner.optimizer=adam-carried` takes from one meta-step's tasks to the next's, and on into the test."""

from dataclasses import dataclass

import torch
from torch import Tensor

from metasplit.meta.settings import InnerSettings

MOMENT, STEPS = "inner.second_moment", "inner.steps_taken"


def carries_moment(loop: InnerSettings) -> bool:
    return loop.optimizer == "adam-carried"


@dataclass
class CarriedMoment:
    """For one batch of tasks. Every inner loop on them begins at `start`, and the latest one leaves its `end`."""

    start: dict[str, Tensor]
    end: dict[str, Tensor] | None = None

    @staticmethod
    def initial(w0: Tensor, loop: InnerSettings) -> dict[str, Tensor]:
        return {MOMENT: torch.zeros_like(w0), STEPS: w0.new_zeros(())} if carries_moment(loop) else {}

    @property
    def second_moment(self) -> Tensor:
        return self.start[MOMENT]

    @property
    def steps(self) -> Tensor:
        return self.start[STEPS]

    def leave(self, second_moment: Tensor, steps: int) -> None:
        self.end = {MOMENT: second_moment.detach(), STEPS: self.steps + steps}
