"""Published test accuracies of Conv-4. A transductive batch of theirs has one query of each class."""

from metasplit.analysis.names import word
from metasplit.analysis.rows import Trial
from metasplit.analysis.runs import TRANSDUCTIVE, Keys, ScoreKey, Scoring

# (data, way, shot): Bai et al. 2021, Table 1. Its tieredImageNet train-train row is from Zhou et al. 2019, Table 2.
TRAIN_TRAIN = {
    ("mini-imagenet", 5, 1): "50.77 ± 0.90",
    ("mini-imagenet", 5, 5): "67.43 ± 0.89",
    ("mini-imagenet", 20, 1): "21.17 ± 0.38",
    ("mini-imagenet", 20, 5): "34.30 ± 0.41",
    ("tiered-imagenet", 5, 1): "54.37 ± 0.93",
    ("tiered-imagenet", 5, 5): "71.45 ± 0.94",
    ("tiered-imagenet", 10, 1): "35.56 ± 0.60",
    ("tiered-imagenet", 10, 5): "54.50 ± 0.71",
}
# (data, way, shot, images of each class in the inner loop): Bai et al. 2021, Tables 1 and 2.
TRAIN_VAL = {
    ("mini-imagenet", 5, 1, 1): "48.76 ± 0.87",
    ("mini-imagenet", 5, 5, 1): "63.92 ± 1.04",
    ("mini-imagenet", 5, 5, 3): "63.56 ± 0.95",
    ("mini-imagenet", 5, 5, 5): "62.09 ± 0.97",
    ("mini-imagenet", 20, 1, 1): "17.52 ± 0.49",
    ("mini-imagenet", 20, 5, 3): "21.32 ± 0.54",
    ("tiered-imagenet", 5, 1, 1): "50.61 ± 1.12",
    ("tiered-imagenet", 5, 5, 1): "67.50 ± 0.94",
    ("tiered-imagenet", 5, 5, 3): "67.30 ± 0.98",
    ("tiered-imagenet", 5, 5, 5): "66.45 ± 1.05",
    ("tiered-imagenet", 10, 1, 1): "29.18 ± 0.57",
    ("tiered-imagenet", 10, 5, 3): "43.15 ± 0.72",
}
# (data, way, shot): Zhou et al. 2019, Tables 1 and 2. Their statistics take in one query beside the support.
INDUCTIVE_TRAIN_TRAIN = {
    ("mini-imagenet", 5, 1): "48.51",
    ("mini-imagenet", 5, 5): "64.15",
    ("mini-imagenet", 20, 1): "20.50",
    ("mini-imagenet", 20, 5): "33.61",
    ("tiered-imagenet", 5, 1): "50.14",
    ("tiered-imagenet", 5, 5): "68.30",
    ("tiered-imagenet", 10, 1): "33.68",
    ("tiered-imagenet", 10, 5): "51.84",
}
OURS = "data.augment", "model.feature_length", "outer.weight_decay"
NOT_THEIRS = "encoder.name", "init_from", "pretrain.epochs", "train_tasks", "model.feature_blur", "model.prior_images"


def published(trial: Trial, key: ScoreKey) -> str:
    """The figure for this method, task and batch norm, with what the run adds. It is "" off the papers' protocol."""
    run = trial.settings | ({"eval.batch_norm": "transductive"} if key == TRANSDUCTIVE else {})
    if key == TRANSDUCTIVE and not trial.seeds(key):
        return ""
    if isinstance(key, Scoring):
        if dict(key.changes).keys() - {"eval.test_queries"} or (key.data, key.split) != (run["data.name"], "test"):
            return ""
        run |= {"way": key.way, "shot": key.shot, "eval.batch_norm": key.batch_norm}
    figure = _figure(run) if trial.first.results["data_details"].get("standard") else ""
    added = ", ".join(
        [word(name) for name in OURS if run.get(name)] + ["Muon"] * (run.get("outer.optimizer") == "muon")
    )
    remarks = ["Zhou et al."] * (run["eval.batch_norm"] == "inductive") + [f"ours adds {added}"] * bool(added)
    return f"{figure} ({'; '.join(remarks)})" if figure and remarks else figure


def _figure(run: Keys) -> str:
    theirs = {"eval.queries": 1, "train_queries": 1, "model.name": "conv4", "model.filters": 32}
    if not theirs.items() <= run.items() or any(map(run.get, NOT_THEIRS)):
        return ""
    if not run["steps"] or run.get("inner.optimizer") == "ridge":
        return ""
    task = run["data.name"], run["way"], run["shot"]
    method = run["method.name"], run["method.rule"], run["method.split"], run["method.adapt"]
    is_inductive = run["eval.batch_norm"] == "inductive"
    if method == ("train-train", "envelope", "whole", "all"):
        return (INDUCTIVE_TRAIN_TRAIN if is_inductive else TRAIN_TRAIN).get(task, "")
    if method == ("train-val", "implicit", "holdout", "all") and run["train_shot"] == run["shot"] and not is_inductive:
        return TRAIN_VAL.get((*task, run["n1"] // run["train_way"]), "")
    return ""
