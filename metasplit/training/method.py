"""A method: its splits and its rule, checked against the other settings."""

from dataclasses import dataclass, replace

from metasplit.config.settings import Settings
from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.meta import splits
from metasplit.meta.inner import minibatch_size
from metasplit.meta.rules import RULES, Rule
from metasplit.meta.settings import InnerSettings
from metasplit.meta.splits import Split


@dataclass(frozen=True)
class Method:
    rule: Rule
    splits: list[Split]
    loop: InnerSettings
    test_loop: InnerSettings

    @property
    def n1(self) -> int:
        return self.splits[0].inner.size

    @property
    def n2(self) -> int:
        return self.splits[0].outer.size

    def warnings(self) -> list[str]:
        seen = self.loop.steps * (minibatch_size(self.loop, self.n1) or self.n1)
        remedy = "Raise inner.steps, or set inner.batch=one-pass."
        return [f"The inner loop sees only {seen} of its {self.n1} examples. {remedy}"] if seen < self.n1 else []


def resolve_method(settings: Settings) -> Method:
    rule, name = _find_rule(settings.method.rule), settings.method.name
    if rule.needs_penalty and settings.lam == 0:
        raise MetasplitError(f"lam must be above 0 for method={name}, whose gradient comes from the penalty.")
    if settings.method.rule == "reptile" and settings.lam != 0:
        raise MetasplitError(f"method={name} has no penalty, so lam must be 0. With one it is method=train-train.")
    if rule.plain_sgd and settings.inner.optimizer != "sgd":
        raise MetasplitError(f"method={name} is defined for plain gradient steps. Set inner.optimizer=sgd.")
    if not rule.uses_outer_loss and settings.method.split != "whole":
        raise MetasplitError(
            f"method.rule={settings.method.rule} has no outer loss to split off. Set method.split=whole."
        )
    if not rule.uses_outer_loss and (settings.method.adapt != "all" or settings.model.shared):
        raise MetasplitError(
            f"method={name} gives no gradient to weights that do not adapt. Use method.adapt=all and no model.shared."
        )
    if settings.data.name == "linear" and settings.method.adapt == "head":
        raise MetasplitError("The linear model has no separate head. Set method.adapt=all, or use method=maml.")

    chosen = _splits(settings)
    loop = replace(
        settings.inner,
        batch=minibatch_size(settings.inner, chosen[0].inner.size),
        safeguard=settings.inner.safeguard and settings.inner.optimizer == "sgd" and not rule.plain_sgd,
    )
    return Method(rule, chosen, loop, replace(loop, batch=None, steps=settings.eval.inner_steps))


def _find_rule(name: str) -> Rule:
    if name in RULES:
        return RULES[name]
    if "." not in name:
        raise MetasplitError(f"method.rule must be one of {', '.join(RULES)}, or module.function, not {name!r}.")
    function = locate("method.rule", name)
    if not callable(function):
        raise MetasplitError(f"method.rule={name} is not a function. Give module.function.")
    return Rule(function)


def _splits(settings: Settings) -> list[Split]:
    if settings.method.split == "holdout":
        return splits.holdout(*settings.train_shape, settings.split_ratio)
    if settings.method.split == "folds":
        return splits.folds(*settings.train_shape, settings.cv.folds, settings.cv.train_on == "fold")
    return splits.whole(*settings.train_shape)
