"""A run's name follows the code that runs, and every setting that matters."""

import functools
import importlib
import os
import sys
import types
from pathlib import Path

import pytest

import metasplit
from metasplit import MetasplitError
from metasplit.config import identity
from metasplit.config.code import identify
from metasplit.config.composition import compose
from metasplit.config.setup import plan_of
from metasplit.importing import locate
from metasplit.meta import rules
from metasplit.schema import TEST_SCORE, WEIGHTS
from tests.helpers import arguments, results_in

QUICK = {"data": "linear", "steps": 1, "meta_batch": 2, "eval.episodes": 2, "eval.val_episodes": 2, "inner.steps": 2}
OWN = QUICK | {"method": {"name": "own", "rule": "mine.rule"}}
CODE = """
import torch
from torch import sinh as squash
from torch import exp as alias
from metasplit.meta import Outcome, adapt

SCALE, TABLE, TENSOR = 1.0, {"a": 1.0}, torch.ones(1)

class Helper:
    share = 1.0

    def factor(self):
        return 1.0 * self.share

class Other:
    def factor(self):
        return 2.0

class Child(Helper):
    bend = torch.cos

def same(value):
    return value

def times(number):
    return lambda value: number * value

scaled = times(1.0)

def rule(task, w0, default=1.0, curve=torch.sin, again=alias):
    weights, _ = adapt(task, w0)
    default = same(again(curve(Child.bend(torch.tensor(default)))))
    return Outcome(scaled(SCALE * TABLE["a"] * TENSOR * default * Helper().factor()) * squash(w0 - weights), weights)
"""
SPELLED_OUT = """
class Block:
    def __call__(self, x, act=tanh, kind=float):
        return act(x)

class Net(nn.Module):
    Norm = nn.BatchNorm2d

    def __init__(self, block=Block):
        super().__init__()

    @property
    def size(self):
        return 1

    @staticmethod
    def make():
        return Net()
"""
ONES = ["SCALE, TABLE, TENSOR = 1", '"a": 1', "share = 1", "return 1", "times(1", "default=1"]
NAMES = {"ones": "zeros", "sinh": "tanh", "torch.sin": "torch.tan", "cos": "tan", "(Helper)": "(Other)", "exp": "log"}
EDITED = [*(CODE.replace(one, one + "2") for one in ONES), *(CODE.replace(*pair) for pair in NAMES.items())]


@pytest.fixture(autouse=True)
def forgotten():
    yield
    for name in ("mine", "my_helper"):
        sys.modules.pop(name, None)


def name_of(settings=OWN):
    composed = compose(settings)
    return identity.identity_of(composed, plan_of(composed), "data", None).folder_name()


def notebook(code):
    module = sys.modules["mine"] = types.ModuleType("mine")
    exec(code, vars(module))
    return module


def write(name, code):
    """Later by some seconds, as an edit is. Python's caches go by the time and the size."""
    path = Path(f"{name}.py")
    time = path.stat().st_mtime + 5 if path.exists() else 0
    path.write_text(code)
    os.utime(path, (time, time))
    importlib.invalidate_caches()


def test_in_a_notebook_every_value_that_the_rule_uses_names_the_run():
    names = []
    for code in [CODE, *EDITED]:
        notebook(code)
        names.append(name_of())
    assert len(set(names)) == len(EDITED) + 1
    notebook("\n\nunrelated = object()\n" + CODE)
    assert name_of() == names[0]


@pytest.mark.parametrize("seen_before", [False, True])
@pytest.mark.parametrize("edited", EDITED, ids=range(len(EDITED)))
def test_a_file_edited_after_its_import_is_not_taken_for_the_new_code(edited, seen_before):
    write("mine", CODE)
    sys.path.append(os.getcwd())
    module = importlib.import_module("mine")
    before = seen_before and name_of()
    write("mine", edited)
    stale = name_of()
    importlib.reload(module)
    assert stale != name_of()
    assert before in (False, stale)


def test_a_global_that_is_set_from_outside_and_a_helpers_file_name_the_run():
    write("my_helper", "def factor():\n    return 1.0\n")
    write("mine", "import my_helper\n" + CODE.replace("default *", "my_helper.factor() *"))
    first = name_of()
    sys.modules["mine"].SCALE = 3.0
    second = name_of()
    sys.modules["mine"].SCALE = 1.0
    assert name_of() == first
    write("my_helper", "def factor():\n    return 2.0\n")
    importlib.reload(sys.modules["my_helper"])
    assert len({first, second, name_of()}) == 3


@pytest.mark.parametrize(
    "change",
    [
        "Child.bend = torch.tan",
        "Child.added = torch.tan",
        "Helper.factor = Other.factor",
        "same = torch.tanh",
        "Helper = Other",
        "rule.__defaults__ = 1.0, torch.tan, alias",
    ],
)
def test_a_function_or_class_that_is_swapped_from_outside_names_the_run(change):
    write("mine", CODE)
    first = name_of()
    exec(change, vars(sys.modules["mine"]))
    assert name_of() != first


def test_names_that_the_file_spells_out_leave_the_released_hash():
    write("mine", "from torch import nn, tanh\n" + SPELLED_OUT)
    assert identify(locate("model", "mine.Net")).reaches is None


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


def test_a_run_is_not_reused_where_its_code_cannot_be_identified():
    notebook(CODE.replace("default *", "next(stream) *") + "stream = (1.0 for _ in range(99))")
    metasplit.train(**OWN)
    with pytest.raises(MetasplitError, match="stream, whose content cannot be read"):
        metasplit.train(**OWN)


def test_evaluate_warns_of_changed_code_and_extend_refuses_it():
    module = notebook(CODE)
    run = metasplit.train(**OWN)
    assert metasplit.evaluate(run)["warnings"] == []
    module.SCALE = 2.0
    assert "has changed" in metasplit.evaluate(run)["warnings"][0]
    with pytest.raises(MetasplitError, match=r"method\.source has changed"):
        metasplit.train(extend=run, steps=2)


def test_a_revision_renames_its_methods_runs_alone(monkeypatch):
    before = [name_of(QUICK | {"method": method}) for method in ("train-val", "train-train")]
    monkeypatch.setattr(rules.Implicit, "revision", 1)
    assert name_of(QUICK | {"method": "train-val"}) != before[0]
    assert name_of(QUICK | {"method": "train-train"}) == before[1]


@pytest.mark.parametrize(("affects", "resumed"), [(WEIGHTS, 0), (TEST_SCORE, 1)])
def test_a_correction_makes_again_what_it_touched(monkeypatch, affects, resumed):
    touched, other = (metasplit.train(**QUICK, lam=lam) for lam in (1.0, 2.0))
    monkeypatch.setattr(identity, "CORRECTIONS", [identity.Correction("sign", affects, {"lam": 1.0})])
    again = metasplit.train(**QUICK, lam=1.0)
    assert again.path != touched.path and again.results["resumed_from_step"] == resumed
    assert metasplit.train(**QUICK, lam=2.0).path == other.path


@pytest.mark.parametrize("others", [[], ["experiment=null", "column=null"]], ids=str)
def test_tuned_null_leaves_out_the_settings_of_single_methods(tiny, cli, others):
    cli("train", *arguments(tiny), "steps=0", "tuned=null", *others)
    (name,) = results_in("runs")
    assert metasplit.train(**tiny | {"steps": 0}, tuned=None).path.name == name
    assert metasplit.train(**tiny | {"steps": 0}).path.name != name


@pytest.mark.parametrize("group", ["method", "recipe"])
def test_null_for_a_group_that_needs_a_choice_is_refused(cli, group):
    assert f"There is no {group}=null" in cli("train", f"{group}=null", fails=True)
