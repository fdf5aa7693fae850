"""Finds the method that the settings name, and checks it against them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from metasplit.errors import MetasplitError
from metasplit.importing import locate
from metasplit.meta.heads import Head, head_of
from metasplit.meta.inner import minibatch_size
from metasplit.meta.method import Method, RuleFunction
from metasplit.meta.rules import RULES
from metasplit.meta.settings import InnerSettings, MethodSettings, SolverSettings
from metasplit.meta.splits import Split, SplitRequest, whole


@dataclass(frozen=True)
class Algorithm:
    """A method, with the splits, the inner loop and the head that its settings come to for tasks of one shape."""

    name: str
    method: Method
    split: str
    """whole, holdout, folds or, for windows of the method's choosing, own."""
    splits: list[Split]
    lam: float
    loop: InnerSettings
    test_loop: InnerSettings
    solver: SolverSettings
    head: Head
    head_only: bool
    """Whether nothing but the head adapts."""
    unused: frozenset[str]
    """The settings that change nothing, and so stay out of a run's identity."""
    test_rate_way: int | None
    """The way that `test_loop`'s rate is for, if it is for one."""

    def test_loop_at(self, way: int) -> InnerSettings:
        """Over features of a fixed length, the loss's curvature grows as the classes get fewer."""
        return replace(self.test_loop, lr=self.test_loop.lr * min(1, way / (self.test_rate_way or way)))

    @property
    def n1(self) -> int:
        return self.splits[0].inner.size

    @property
    def n2(self) -> int:
        return self.splits[0].outer.size

    @property
    def assumes_minimum(self) -> bool:
        """Whether its gradient is right only if the inner loop ends near one."""
        return self.method.needs_penalty and self.method.uses_inner_loop

    @property
    def keeps_backbone(self) -> bool:
        """Whether it is known that adapting leaves the features as they are."""
        return "inner" in self.method.unused_settings or (self.head_only and self.method.uses_inner_loop)

    def warnings(self) -> list[str]:
        seen = self.loop.steps * (minibatch_size(self.loop, self.n1) or self.n1)
        remedy = "Raise inner.steps, or set inner.batch=one-pass."
        return [f"The inner loop sees only {seen} of its {self.n1} examples. {remedy}"] if seen < self.n1 else []


def find_rule(name: str) -> Any:
    """The class or function that `method.rule` names."""
    if name in RULES:
        return RULES[name]
    if "." not in name:
        raise MetasplitError(
            f"method.rule must be one of {', '.join(RULES)}, module.function or module.Class, not {name!r}."
        )
    return locate("method.rule", name)


def make_method(rule: Any, args: Mapping[str, Any], name: str) -> Method:
    """From a subclass of `Method`, an object of one, or a rule function."""
    try:
        if isinstance(rule, Method) and not args:
            return rule
        if inspect.isclass(rule) and issubclass(rule, Method):
            return rule(**args)
        if callable(rule) and not inspect.isclass(rule):
            inspect.signature(rule).bind("task", "w0", **args)
            return RuleFunction(rule, dict(args))
    except (TypeError, ValueError) as error:
        raise MetasplitError(f"method={name} refuses method.args={dict(args)} ({error}). Check them.") from error
    raise MetasplitError(
        f"The rule of method={name} is not a function, nor a subclass of metasplit.meta.Method. Set method.rule to one."
    )


def make_algorithm(
    method: Method,
    settings: MethodSettings,
    request: SplitRequest,
    lam: float,
    inner: InnerSettings,
    solver: SolverSettings,
    test_steps: int | None = None,
    test_rate_way: int | None = None,
) -> Algorithm:
    """A test task takes `test_steps` full-batch steps or, with None, the same steps as a training task."""
    name, unused = settings.name, method.unused_settings
    inner = InnerSettings() if "inner" in unused else inner
    head = head_of(inner)
    if method.needs_penalty and lam == 0:
        raise MetasplitError(f"lam must be above 0 for method={name}, which relies on the penalty.")
    if "lam" in unused and lam != 0:
        raise MetasplitError(f"method={name} has no penalty, so lam must be 0. method=train-train has one.")
    if "inner.optimizer" in unused and inner.optimizer != "sgd":
        raise MetasplitError(f"method={name} is defined for plain gradient steps. Set inner.optimizer=sgd.")
    if not head.takes_steps:
        if lam == 0:
            remedy = "Use method=train-train" if "lam" in unused else "Set lam above 0"
            raise MetasplitError(f"inner.optimizer=ridge needs a penalty, and method={name} has none. {remedy}.")
        inner = replace(inner, batch=None)
    if "split_ratio" in unused and request.kind != "whole":
        raise MetasplitError(f"method.rule={settings.rule} has no outer loss to split off. Set method.split=whole.")
    split, splits = _splits(method, request, name)
    loop = replace(
        inner,
        batch=minibatch_size(inner, splits[0].inner.size),
        safeguard=inner.safeguard and inner.optimizer == "sgd" and "inner.optimizer" not in unused,
    )
    test_loop = replace(loop, batch=None, steps=test_steps) if test_steps else replace(loop, batch=inner.batch)
    if settings.rule in RULES:  # a user's may read any setting, whatever the head
        unused |= {"inner", "cg"} if not head.takes_steps else set()
        unused |= {"cg.damping", "cg.curvature"} if solver.steps == 0 else set()
    head_only = settings.adapt == "head" or not head.takes_steps
    return Algorithm(name, method, split, splits, lam, loop, test_loop, solver, head, head_only, unused, test_rate_way)


def _splits(method: Method, request: SplitRequest, name: str) -> tuple[str, list[Split]]:
    if method.split is not None:
        if request.kind not in ("whole", method.split):  # whole is also what an unset method.split reads as
            raise MetasplitError(f"method={name} needs its {method.split} split. Drop method.split={request.kind}.")
        request = request._replace(kind=method.split)
    splits, examples = list(method.splits(request)), request.classes * request.per_class
    if type(method).splits is Method.splits:
        return request.kind, splits
    if not splits or not all(0 <= inner.size <= examples >= outer.size > 0 for inner, outer in splits):
        raise MetasplitError(f"method={name} gives the splits {splits}. Each window must fit in {examples} examples.")
    return "whole" if splits == whole(request.classes, request.per_class) else "own", splits
