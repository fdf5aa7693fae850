"""The regression tasks of Finn et al. (2017), written as a user's `episodes=` are."""

import numpy as np


def sine_waves(split: str, rng: np.random.Generator, way: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    amplitude, phase = rng.uniform(0.1, 5), rng.uniform(0, np.pi)
    x = rng.uniform(-5, 5, (count, 1))
    return x, amplitude * np.sin(x + phase)
