"""`init_from=RUN`: what a new run keeps of RUN beside its best weights, and where it may undo them."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace

from metasplit.config.checks import check_weights_fit
from metasplit.config.components import Components
from metasplit.config.identity import Identity
from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.meta.carried import MOMENT, STEPS, carries_moment
from metasplit.models.base import Weights
from metasplit.models.own_module.with_prior import PREFIX as PRIOR
from metasplit.runs.checkpoint import Checkpoint
from metasplit.runs.folder import RunFolder
from metasplit.schema import as_typed, flatten

SHAPE_THE_NETWORK = "model.filters", "data.size", "data.channels"
SHAPE_THE_GRADIENTS = "method.adapt", "model.adapt", "model.shared", "model.feature_length"
SHAPE_THE_FEATURES = "model.feature_length", "model.feature_blur", "model.prior_images"
SHAPE_THE_ADAPTATION = "lam", "inner.optimizer", "inner.lr"

logger = logging.getLogger(__name__)


def require_same_encoder(best: Checkpoint, settings: Settings) -> None:
    """Another encoder's vectors may well have the same length, and then no shape would tell."""
    before, now = best.settings.encoder, settings.encoder
    if before.name and (before.fingerprint, before.size) != (now.fingerprint, now.size):
        raise MetasplitError(
            f"init_from={settings.init_from} was trained on other vectors. Set encoder={before.name} "
            f"encoder.size={before.size}, with the weights whose fingerprint is {before.fingerprint}."
        )
    if now.name and not before.name:
        raise MetasplitError(f"init_from={settings.init_from} was trained without an encoder. Set encoder=none.")


def what_applies(best: Checkpoint, components: Components, data_fingerprint: str) -> Checkpoint:
    _require_same_network(best, components)
    model, fixed = components.settings.model, best.fixed
    # Weights adapt to their prior, so it stays for as long as it describes the data and the backbone.
    still_holds = best.data_fingerprint == data_fingerprint and not components.settings.pretrain.epochs
    if model.is_built_in("conv4", "resnet12") and not (model.has("prior_images") and still_holds):
        fixed = {name: value for name, value in fixed.items() if model.is_module and not name.startswith(PRIOR)}
    return replace(best, learned=best.learned._replace(state=_state_that_applies(best, components)), fixed=fixed)


def warn_of_changes(best: Checkpoint, folder: RunFolder, components: Components, identity: Identity) -> None:
    """Its settings do not come along, and under others its weights can score far less."""
    settings, before, now = components.settings, folder.record()["identity"], identity.entries
    keys = [key for key in SHAPE_THE_FEATURES if key in before or key in now]
    keys += [key for key in SHAPE_THE_ADAPTATION if key in before and key in now]
    if changed := _as_typed(best.settings, _changed(best.settings, settings, keys)):
        logger.warning("init_from was trained with %s. Give those too, unless you mean to change them.", changed)
    if settings.pretrain.epochs and not components.model.is_frozen:
        logger.warning("Pre-training goes on from init_from's weights, and can undo them. pretrain.epochs=0 skips it.")


def _require_same_network(best: Checkpoint, components: Components) -> None:
    same_kind = best.settings.model.name == components.settings.model.name
    needed = (
        _as_typed(best.settings, _changed(best.settings, components.settings, SHAPE_THE_NETWORK)) if same_kind else ""
    )
    check_weights_fit(components.model, best.learned.weights, f"init_from={components.settings.init_from}", needed)


def _state_that_applies(best: Checkpoint, components: Components) -> Weights:
    """A method's state needs the same rule. Adam's needs the same gradients: at a moment of 0, its steps are 30 η."""
    changed = _changed(best.settings, components.settings, SHAPE_THE_GRADIENTS)
    if changed and carries_moment(components.algorithm.loop) and MOMENT in best.learned.state:
        logger.warning("Adam's moment starts afresh, since init_from had another %s.", " and ".join(changed))
    same_rule, state = best.settings.method.rule == components.settings.method.rule, best.learned.state
    return {name: state[name] for name in state if (not changed if name in (MOMENT, STEPS) else same_rule)}


def _changed(earlier: Settings, later: Settings, keys: Iterable[str]) -> list[str]:
    before, now = flatten(asdict(earlier)), flatten(asdict(later))
    return [key for key in keys if before[key] != now[key]]


def _as_typed(settings: Settings, keys: Iterable[str]) -> str:
    values = flatten(asdict(settings))
    return " ".join(f"{key}={as_typed(values[key])}" for key in keys)
