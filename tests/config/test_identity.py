"""A run's name follows the method that is given, and every setting that matters."""

import functools
import sys
import types

import pytest

import metasplit
from metasplit import MetasplitError
from metasplit.config import identity
from metasplit.config.components import algorithm_of
from metasplit.config.composition import compose
from metasplit.meta import rules
from tests.helpers import arguments, results_in

QUICK = {"data": "linear", "steps": 1, "meta_batch": 2, "eval.episodes": 2, "eval.val_episodes": 2, "inner.steps": 2}
CODE = """
def times(number):
    return lambda task, w0: number

scaled = times(1.0)

def rule(task, w0):
    pass
"""


@pytest.fixture(autouse=True)
def forgotten():
    yield
    sys.modules.pop("mine", None)


def name_of(settings):
    composed = compose(settings)
    return identity.identity_of(composed, algorithm_of(composed), "data", None).folder_name()


def notebook(code):
    module = sys.modules["mine"] = types.ModuleType("mine")
    exec(code, vars(module))
    return module


def test_a_method_given_as_an_object_is_the_one_that_runs():
    module = notebook(CODE)
    assert compose({"method": module.rule}).method.rule == "mine.rule"
    wrapper, earlier = functools.wraps(module.rule)(lambda task, w0: None), module.rule
    exec(CODE, vars(module))
    for rule in (wrapper, earlier, module.scaled):
        with pytest.raises(MetasplitError, match="does not lead to the one given"):
            compose({"method": rule})
    with pytest.raises(MetasplitError, match=r"keywords from method\.args"):
        compose({"method": rules.Reptile()})


def test_an_own_method_does_not_pass_for_the_built_in_one_of_its_name():
    module = notebook("from metasplit.meta import Method\nclass Anil(Method): pass\nclass Mine(Method): pass")
    anil, mine = (compose({"data": "folder", "method": method}) for method in (module.Anil, module.Mine))
    assert (anil.method.name, anil.method.adapt, anil.lam, anil.inner) == ("own-anil", "all", mine.lam, mine.inner)


def test_a_revision_renames_its_methods_runs_alone(monkeypatch):
    before = [name_of(QUICK | {"method": method}) for method in ("train-val", "train-train")]
    monkeypatch.setattr(rules.Implicit, "revision", 1)
    assert name_of(QUICK | {"method": "train-val"}) != before[0]
    assert name_of(QUICK | {"method": "train-train"}) == before[1]


@pytest.mark.parametrize("others", [[], ["experiment=null", "column=null"]], ids=str)
def test_tuned_null_leaves_out_the_settings_of_single_methods(tiny, cli, others):
    cli("train", *arguments(tiny), "steps=0", "tuned=null", *others)
    (name,) = results_in("runs")
    assert metasplit.train(**tiny | {"steps": 0}, tuned=None).path.name == name
    assert metasplit.train(**tiny | {"steps": 0}).path.name != name


@pytest.mark.parametrize("group", ["method", "recipe"])
def test_null_for_a_group_that_needs_a_choice_is_refused(cli, group):
    assert f"There is no {group}=null" in cli("train", f"{group}=null", fails=True)
