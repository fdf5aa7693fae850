"""What is checked before the first step: that the splits can give the episodes, and that saved weights fit."""

from collections.abc import Iterable

from metasplit.config.settings import Settings
from metasplit.data.episodes import EpisodeSource
from metasplit.errors import MetasplitError
from metasplit.models.base import Model, Weights


def check_splits(settings: Settings, episodes: EpisodeSource, splits: Iterable[str]) -> None:
    for split in splits:
        if split == "train":
            way, per_class = settings.train_shape
            way_key = "train_way" if settings.train_way else "way"
            shot_keys = "train_shot + " if settings.train_shot else "shot + "
            shot_keys += "1" if settings.train_queries == 1 else "train_queries"
        else:
            way, shot = settings.support_shape(split)
            per_class, way_key, shot_keys = shot + settings.eval.queries, "way", "shot + eval.queries"
            way_key = "eval.val_way" if split == "val" and settings.eval.val_way else way_key
        most, smallest = episodes.capacity(split)
        if way > most.way:
            remedy = (
                f"set eval.val_way={most.way}" if (split, way_key) == ("val", "way") and most.way > 1 else "add classes"
            )
            raise MetasplitError(
                f"{way_key}={way}, but the {split} split has only {most.way} classes. Lower it, or {remedy}."
            )
        if per_class > most.per_class:
            raise MetasplitError(
                f"{shot_keys} needs {per_class} images of each class, but the {split} class {smallest!r} has only "
                f"{most.per_class}. Lower {shot_keys.removesuffix(' + 1').replace('+', 'or')}, or add images."
            )


def check_weights_fit(model: Model, weights: Weights, run: str, needed: str = "") -> None:
    """`needed` has the settings that would make them fit, if those are known."""
    wanted, found = (
        {name: value.shape[name in model.head :] for name, value in some.items()}
        for some in (model.initial_weights(2, 0), weights)
    )
    if wanted != found:
        remedy = f"Set {needed}" if needed else "Use the model, data.size and data.channels that it had"
        raise MetasplitError(f"{run} holds another network. {remedy}.")
