"""Published test accuracies of Conv-4, with transductive batch norm and one query a class."""

from typing import Any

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
OURS = "data.augment", "model.feature_length"


def published(results: dict[str, Any]) -> str:
    """The figure for a run's method and task, or "" if its protocol is not the papers'.

    It names what `recipe=paper` adds to their network and data, where the run has that.
    """
    figure, added = _figure(results), [key for key in OURS if results["identity"].get(key)]
    return f"{figure} (ours adds {' and '.join(added)})" if figure and added else figure


def _figure(results: dict[str, Any]) -> str:
    run = results["identity"]
    protocol = run["eval.batch_norm"], run["eval.queries"], run["model.name"], run.get("model.filters")
    if protocol != ("transductive", 1, "conv4", 32) or not results["data_details"].get("standard") or not run["steps"]:
        return ""
    if run["train_tasks"] or run["init_from"] or run.get("pretrain.epochs"):
        return ""
    not_theirs = {"train_queries", "model.feature_blur", "model.prior_images"}
    if run["inner.optimizer"] == "ridge" or not_theirs & run.keys():
        return ""
    task = run["data.name"], run["way"], run["shot"]
    method = run["method.name"], run["method.rule"], run["method.split"], run["method.adapt"]
    if method == ("train-train", "envelope", "whole", "all"):
        return TRAIN_TRAIN.get(task, "")
    if method == ("train-val", "implicit", "holdout", "all") and run["train_shot"] == run["shot"]:
        return TRAIN_VAL.get((*task, run["n1"] // run["train_way"]), "")
    return ""
