"""Brings what an earlier release stored to today's form."""

from collections.abc import Mapping
from typing import Any

from metasplit.data.settings import LEGACY_NAMES
from metasplit.models.own_module.with_prior import PREFIX as PRIOR
from metasplit.models.settings import ModelSettings
from metasplit.runs.leaks import NOT_IN_IMAGENET, Leak, weights_from_outside
from metasplit.schema import flatten, merge

# The keys that came later, at what they were until then, each beside a key that shows whether it applies.
LATER_KEYS = {
    "model.feature_length": (None, "model.name"),
    "model.feature_blur": (False, "model.filters"),
    "model.prior_images": (0, "model.filters"),
    "train_queries": (1, "shot"),
    "outer.weight_decay": (0.0, "outer.lr"),
    "eval.test_queries": (1, "eval.episodes"),
    "eval.inner_way": (None, "eval.inner_steps"),
}
NO_PRIOR = {"model.prior_images": 0}
RENAMED_KEYS = {"model.reaches": "model.behaviour", "method.reaches": "method.behaviour"}
WORDS_OF_LEAKS = {
    Leak.IMAGENET: "seen ImageNet",
    Leak.OTHER_DATA: "trained on other data or other splits",
    Leak.FILE: "began with weights from a file",
    Leak.CODE: "began with weights that its code loads or keeps",
    Leak.COPIES: "repeat another of their class, which raises the scores",
}


def completed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Any of a run's JSON files, a card or a checkpoint, with the keys that its release did not write."""
    record = dict(record)
    if "settings" in record:  # a split that was drawn at random was then drawn in another way
        data = record["settings"]["data"]
        record["settings"] = {**record["settings"], "data": {"legacy": data["name"] in LEGACY_NAMES, **data}}
    if _ignored_its_prior(record):
        record |= {"settings": merge(record["settings"], NO_PRIOR)} if "settings" in record else {}
        record |= {"identity": record["identity"] | NO_PRIOR} if "identity" in record else {}
    for part in record.keys() & {"identity", "protocol"}:
        entries = {RENAMED_KEYS.get(key, key): value for key, value in record[part].items()}
        later = {key: value for key, (value, sign) in LATER_KEYS.items() if sign in entries and key not in entries}
        record[part] = entries | {key: later[key] for key in later if part == "identity" or key.startswith("eval.")}
    if record.keys() & {"warnings", "protocol"} and "possible_leaks" not in record:
        record["possible_leaks"] = _leaks_of(record)
    if "evaluations" in record:
        record["evaluations"] = list(map(completed, record["evaluations"]))
    return record


def _ignored_its_prior(record: Mapping[str, Any]) -> bool:
    """ResNet-12 once had none, whatever its settings said."""
    if "identity" in record:
        entries, has_one = record["identity"], "model.prior_images" in record["identity"]
    elif "fixed" in record:
        entries, has_one = flatten(record["settings"]), any(name.startswith(PRIOR) for name in record["fixed"])
    else:
        return False
    kind = [entries.get(f"model.{key}") for key in ("name", "_target_", "batch_norm")]
    return kind == ["resnet12", None, "batch"] and not has_one


def _leaks_of(record: Mapping[str, Any]) -> list[str]:
    warnings = record.get("warnings", [])
    leaks = [leak for leak, words in WORDS_OF_LEAKS.items() if any(words in one for one in warnings)]
    if (identity := record.get("identity")) and "left_out_classes" not in record:  # it warned of fewer cases then
        model = merge({}, {key: value for key, value in identity.items() if key.startswith("model.")})["model"]
        outside = weights_from_outside(
            ModelSettings(model["name"], _target_=model.get("_target_"), args=model.get("args", {}))
        )
        leaks += [Leak.IMAGENET] * ("imagenet" in outside and identity["data.name"] not in NOT_IN_IMAGENET)
        leaks += [Leak.FILE] * ("file" in outside)
    return [leak.value for leak in dict.fromkeys(leaks)]


def kept_its_copies(record: Mapping[str, Any]) -> bool:
    """Whether it is from before copies of pictures were left out, and warned that it had many."""
    words = WORDS_OF_LEAKS[Leak.COPIES], "in more than one split"
    return "left_out_classes" not in record and any(one in text for text in record.get("warnings", []) for one in words)
