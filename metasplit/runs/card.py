"""The page that goes with exported weights: how they were made, what they score, and on what terms."""

import shlex
from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from metasplit.config.composition import DEFAULT_RECIPE, choices_of, departures, implied_choices, recipes
from metasplit.config.settings import Settings
from metasplit.meta.carried import MOMENT, STEPS, carries_moment
from metasplit.meta.heads import head_of
from metasplit.models.own_module.with_prior import PREFIX as PRIOR
from metasplit.models.settings import ModelSettings
from metasplit.runs.card_code import conv4_code
from metasplit.runs.results import KEPT_THE_START, kept_the_start
from metasplit.schema import as_typed, roles

IMAGENET = (
    "These weights were learned from ImageNet's pictures, whose [terms](https://www.image-net.org/download.php) allow "
    "only non-commercial research and education. Keep to them when you use the weights."
)
ADAPTATION = "inner.optimizer", "inner.lr", "eval.inner_steps", "eval.inner_way", "lam"
OTHER_TERMS = "The terms of the training data, and of any weights that the model began with, hold for these too."


def card_text(name: str, settings: Settings, card: dict[str, Any]) -> str:
    data, details = settings.data, card["data_details"]
    counts = ", ".join(f"{count} {split}" for split, count in details.get("classes", {}).items())
    images = f", {card['images_seen']:,} images through a backward pass" if "images_seen" in card else ""
    kind = "Pre-trained" if settings.pretrain.epochs and not card["best_step"] else f"`{card['method']}`"
    of_some_scores = [one for scored in card["evaluations"] for one in scored.get("warnings", [])]
    numbered = [one for one in dict.fromkeys(of_some_scores) if one not in card["warnings"]]
    leaks = dict.fromkeys(reason for scored in (card, *card["evaluations"]) for reason in scored["possible_leaks"])
    parts = [
        f"# {name}",
        f"{kind} weights from metasplit {card['versions']['metasplit']}, made by",
        f"```sh\n{command_of(settings)}\n```",
        f"That took {card['seconds']:,.0f} s on {card['hardware']}: {card['tasks']:,} tasks{images}. "
        + (KEPT_THE_START if kept_the_start(card) else f"Validation chose step {card['best_step']:,}."),
        f"The data is `{data.name}`, with the fingerprint `{card['data_fingerprint']}`."
        + (f" Its {_examples(settings)}, and its classes are {counts}." if counts else "")
        + " These are not the standard classes, images or size." * (details.get("standard") is False),
        "## Scores",
        _scores(card, numbered),
        *[f"‡ The weights may have seen the scored classes: {'; '.join(leaks)}."] * bool(leaks),
        *(f"Warning {number}: {warning}" for number, warning in enumerate(numbered, 1)),
        *(f"Warning: {warning}" for warning in card["warnings"]),
        "## Loading",
        "This folder serves as `run=` in `metasplit predict` and `metasplit evaluate`, and as `init_from=` beside "
        "the settings above"
        + " and `pretrain.epochs=0`" * bool(settings.pretrain.epochs)
        + ". `weights.pt` is a plain state dict. Its head is only where a task's own head starts.",
        *_loading(settings, card),
        "## Terms",
        IMAGENET if data.name in ("mini-imagenet", "tiered-imagenet") else OTHER_TERMS,
    ]
    return "\n\n".join(parts) + "\n"


def command_of(settings: Settings) -> str:
    """The shortest that gives these settings, from any recipe."""
    groups = choices_of(settings)
    free = {key for key, role in roles(Settings).items() if not role.affects}
    usual, commands = roles(Settings), []
    implied: dict[str, Any] = {"tuned": None} if implied_choices({"method.rule": settings.method.rule} | groups) else {}
    for recipe in recipes().keys() - {DEFAULT_RECIPE}:
        changes = {
            k: v for k, v in departures(settings, groups | implied | {"recipe": recipe}).items() if k not in free
        }
        words = [f"{key}={value}" for key, value in groups.items()] + [f"recipe={recipe}"]
        words += ["data.root=DIR"] * (not settings.data.is_generated)
        commands.append(
            words + [f"{'+' * (key not in usual)}{key}={as_typed(value)}" for key, value in changes.items()]
        )
    return shlex.join(["metasplit", "train", *min(sorted(commands), key=len)])


def _examples(settings: Settings) -> str:
    data, encoder = settings.data, settings.encoder
    if encoder.name:
        return f"images went through the encoder `{encoder.name}` at {encoder.size}×{encoder.size}"
    return f"examples have the shape {data.array_shape}" if data.array_shape else f"images are {data.size}×{data.size}"


def _scores(card: dict[str, Any], numbered: list[str]) -> str:
    """A score names those of the `numbered` warnings that it has."""
    own = [card | {"split": split} for split in ("val", "test") if card[split]]
    rows = []
    for one in own + card["evaluations"]:
        split, protocol = one["split"], one.get("protocol", {})
        way = one["way"] if protocol or split == "test" else card["identity"].get("eval.val_way") or one["way"]
        usual = card["identity"] | card
        changes = {key: value for key, value in protocol.items() if value != usual.get(key, value)}
        shown = ("way", "shot", "eval.batch_norm", "eval.episodes", "eval.val_way", "eval.test")
        others = [f"`{key}={as_typed(value)}`" for key, value in changes.items() if key not in shown]
        others += [f"**warning {k}**" for k, warning in enumerate(numbered, 1) if warning in one.get("warnings", [])]
        if left_out := (one.get("left_out_classes") or {}).get(split):
            others.append(f"{len(left_out)} seen classes left out")
        both = {"transductive": one.get(f"{split}_transductive"), one["batch_norm"]: one[split]}
        for batch_norm, scores in both.items():
            if scores:
                figure = _figure(scores) + "‡" * bool(card["possible_leaks"] or one["possible_leaks"])
                task = one["data"], split, way, one["shot"], batch_norm, scores["episodes"]
                rows.append([*("" if cell is None else str(cell) for cell in task), figure, " ".join(others)])
    header = ["data", "classes", "way", "shot", "batch norm", "episodes", "accuracy in %, 95% interval", "with"]
    return tabulate(sorted(rows), header, "github", disable_numparse=True)


def _figure(scores: dict[str, Any]) -> str:
    figure = f"loss {scores['loss']:.4g}" if scores["accuracy"] is None else f"{100 * scores['accuracy']:.2f}"
    return figure + (f" ± {100 * scores['ci95']:.2f}" if scores["ci95"] else "")


def _loading(settings: Settings, card: dict[str, Any]) -> list[str]:
    model, data, parts = settings.model, settings.data, []
    if settings.encoder.name:
        parts.append(
            "The weights take the encoder's vectors: what timm's model gives without its classifier, after the "
            "resizing, crop and normalisation of its own configuration. The encoder's weights are not in this folder. "
            f"Their fingerprint is `{settings.encoder.fingerprint}`, and others are refused."
        )
    if model.is_built_in("conv4"):
        is_ridge = not head_of(settings.inner).takes_steps and settings.method.rule in ("envelope", "implicit")
        classifies = is_ridge and not (settings.outer.learn_head or card["identity"].get("init_from"))
        parts += [
            f"This code needs only PyTorch. Its images are (N, {data.channels}, {data.size}, {data.size}) from 0 to 1: "
            + (
                f"each picture's central square at data.crop={data.crop:g}, scaled"
                if data.crop
                else "each whole picture, squashed to a square"
            )
            + " with Pillow's Lanczos filter.",
            f"```python\n{conv4_code(settings, classifies)}```",
        ]
        if not classifies:
            known = {key: card["identity"].get(key) for key in ADAPTATION}
            used = " ".join(f"{key}={as_typed(value)}" for key, value in known.items() if value is not None)
            parts.append(
                f"The scores come after the method's adaptation to the support (`{used}`), which this code leaves out. "
                "`metasplit.load_run(FOLDER).adapt(images, labels)` gives a plain module that has had it."
            )
    else:
        parts += _around_a_module(model)
    if card["has_method_state"]:
        parts.append("`method_state.pt` has what the method learned besides.")
    if card["has_method_state"] and carries_moment(settings.inner):
        parts.append(
            f"The scores need Adam, with β1 = 0, to start each task from `{MOMENT}` and `{STEPS}` in that file. The "
            "first is its `exp_avg_sq`, as one vector in the order of the weights."
        )
    return parts


def _around_a_module(model: ModelSettings) -> Iterator[str]:
    if model.feature_length:
        yield f"The head takes features less their support's mean, each scaled to length {model.feature_length:g}."
    if model.has("prior_images"):
        yield (
            f"The entries under `{PRIOR}` are not the module's. They are the training images' mean feature and batch "
            f"statistics, and the scores pool them with a support's own, as if from {model.prior_images} more images. "
            "`metasplit.load_run(FOLDER).adapt(images, labels)` gives a plain module that has them pooled."
        )
