"""Standard Gaussian inputs, and the spectra of their Gram matrices."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import wishart

# Small batches stay in the cache, and keep memory flat however many tasks are asked for.
ENTRIES_PER_BATCH = 200_000


def input_batches(tasks: int, n: int, d: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The inputs of `tasks` tasks, in batches of shape (some tasks, n, d)."""
    size = max(1, ENTRIES_PER_BATCH // (n * max(n, d)))
    for start in range(0, tasks, size):
        yield rng.standard_normal((min(size, tasks - start), n, d))


def gram_spectra(draws: int, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """The eigenvalues of XᵀX for Gaussian X of shape (rows, columns), zeros included: (draws, columns)."""
    spectra = np.zeros((draws, columns))
    rank = min(rows, columns)
    if rank > 0:
        # XᵀX and XXᵀ share their non-zero eigenvalues, so the smaller one is drawn, and without forming X.
        grams = wishart.rvs(df=max(rows, columns), scale=np.eye(rank), size=draws, random_state=rng)
        spectra[:, :rank] = np.linalg.eigvalsh(np.reshape(grams, (draws, rank, rank)))
    return spectra


def covariance_spectra(draws: int, n: int, d: int, rng: np.random.Generator) -> np.ndarray:
    """The eigenvalues of S = XᵀX/n, where S = 0 for n = 0: (draws, d)."""
    return gram_spectra(draws, n, d, rng) / max(n, 1)
