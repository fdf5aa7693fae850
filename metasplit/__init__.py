"""Few-shot meta-learning with and without the train-validation split.

These names are the public interface, with those in `__all__` of `metasplit.meta`, `metasplit.theory` and
`metasplit.learn2learn`. Everything else may change between releases.
"""

from metasplit.api import Run, evaluate, fit, load_run, predict, report, train
from metasplit.data.datasets import prepare
from metasplit.data.sampled_episodes import Episodes
from metasplit.errors import MetasplitError
from metasplit.scoring.classifier import Classifier, load_classifier
from metasplit.scoring.prediction import Prediction
from metasplit.training.meta_learner.learner import MetaLearner

__all__ = [
    "Classifier",
    "Episodes",
    "MetaLearner",
    "MetasplitError",
    "Prediction",
    "Run",
    "evaluate",
    "fit",
    "load_classifier",
    "load_run",
    "predict",
    "prepare",
    "report",
    "train",
]
