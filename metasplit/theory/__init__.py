"""The linear models of Bai et al. (2021) and Saunshi et al. (2020), in float64 numpy.

The names listed here and `metasplit.theory.simulate` are the public API. See docs/theory.md.
"""

from metasplit.theory.constants import best_lam, error_constant, rho
from metasplit.theory.convex import convex_lower_bound
from metasplit.theory.estimation_error import expected_error
from metasplit.theory.estimators import Bayes, CrossVal, Envelope, TrainTrain, TrainVal, fit_centroid
from metasplit.theory.ridge import ridge_solve
from metasplit.theory.two_layer import replearn_scale, reptile_scale

__all__ = [
    "Bayes",
    "CrossVal",
    "Envelope",
    "TrainTrain",
    "TrainVal",
    "best_lam",
    "convex_lower_bound",
    "error_constant",
    "expected_error",
    "fit_centroid",
    "replearn_scale",
    "reptile_scale",
    "rho",
    "ridge_solve",
]
