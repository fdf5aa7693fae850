"""A stored run or pre-training is reused only by code that does the same."""

import hashlib
import importlib
import os
import random
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import metasplit
from metasplit import MetasplitError
from metasplit.config.behaviour import agree, comparable_identities
from metasplit.config.composition import compose
from metasplit.config.probe import probes_of
from tests.helpers import ENVIRONMENT, arguments

CODE = """
import os
import numpy as np
import torch
from torch import nn
from metasplit.meta import Method
import my_helper

SLOPE, STEP = 0.1, 1.0

def setting(name):
    return float(os.environ.get(name, 1))

class Net(nn.Module):
    def __init__(self, path=None):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 4, stride=4), nn.BatchNorm2d(4)
        self.branch = nn.Parameter(torch.zeros(4, 1, 1))
        self.frozen = nn.Parameter(torch.ones(4, 1, 1), requires_grad=False)
        self.register_buffer("shift", torch.zeros(4, 1, 1))
        if path:
            self.load_state_dict(torch.load(path))

    def forward(self, x):
        x = my_helper.bend(self.norm(self.conv(x)) * self.frozen + self.shift)
        x = nn.functional.leaky_relu(x, SLOPE) * setting("FORWARD") + self.branch * x.sin() * setting("BRANCH")
        return (x.detach() + setting("BACKWARD") * (x - x.detach())).flatten(1)

class Mine(Method):
    split = "holdout"

    def __init__(self, share=1.0):
        self.share = share

    def initial_state(self, w0):
        return {"rate": torch.tensor(0.1 * setting("STATE"))}

    def adapt(self, task, w0):
        testing = 1 if w0.requires_grad else setting("TESTING")
        many = setting("MANY") if task.inner.size > 4 and len(w0[0]) > 100 else 1
        rate = task.state["rate"][:, None] * STEP * self.share * testing * many * my_helper.factor()
        return w0 - rate * task.inner.gradient(w0)
"""
HELPER = "def bend(x):\n    return x.tanh()\n\ndef factor():\n    return 1.0\n"
MODEL, METHOD = {"model._target_": "mine.Net"}, {"method": {"name": "mine", "rule": "mine.Mine"}, "lam": 0}
PRETRAINING = {"pretrain.epochs": 1, "pretrain.batch": 32}


def write(name, code):
    """Later by some seconds, as an edit is. Python's caches go by the time and the size."""
    path = Path(f"{name}.py")
    time = path.stat().st_mtime + 5 if path.exists() else 0
    path.write_text(code)
    os.utime(path, (time, time))
    importlib.invalidate_caches()


def edit(name, old, new):
    text = Path(f"{name}.py").read_text()
    assert old in text
    write(name, text.replace(old, new))
    importlib.reload(sys.modules[name])


@pytest.fixture(autouse=True)
def mine():
    write("my_helper", HELPER)
    write("mine", CODE)
    sys.path.append(os.getcwd())
    yield importlib.import_module("mine")
    for name in ("mine", "my_helper"):
        sys.modules.pop(name, None)


@pytest.fixture
def quick(tiny):
    return {key: value for key, value in tiny.items() if key != "model.filters"} | MODEL | {"steps": 1}


def pretrainings():
    return len(list(Path("runs/pretraining").iterdir()))


def probes(settings):
    return probes_of(compose(settings), torch.device("cpu"))


@pytest.mark.parametrize("name", ["conv.weight", "frozen", "shift"])
def test_a_replaced_weights_file_gives_a_new_run_and_pretraining(quick, mine, name):
    settings, state = quick | PRETRAINING | {"model.args.path": "body.pt"}, mine.Net().state_dict()
    torch.save(state, "body.pt")
    first = metasplit.train(**settings)
    changed = state[name].clone()
    changed.view(-1)[0] += 0.01
    torch.save(state | {name: changed}, "body.pt")
    second = metasplit.train(**settings)
    assert second.path != first.path and pretrainings() == 2
    assert second.results["test"] == metasplit.train(**settings, out="afresh").results["test"] != first.results["test"]
    assert metasplit.evaluate(first)["test"] == first.results["test"]
    assert not any("has changed" in one for one in metasplit.evaluate(first)["warnings"])
    assert metasplit.train(extend=first, steps=2).results["probes"] == first.results["probes"]
    torch.save(state, "body.pt")
    assert metasplit.train(**settings).path == first.path


def test_a_replaced_checkpoint_of_timm_gives_a_new_run(tiny):
    timm = pytest.importorskip("timm")
    model = {"model": "timm", "model.args.model_name": "test_resnet", "model.args.checkpoint_path": "body.pt"}
    paths = set()
    for _ in range(2):
        torch.save(timm.create_model("test_resnet").state_dict(), "body.pt")
        paths.add(metasplit.train(**tiny | model | {"steps": 0, "eval.test": False, "eval.val_episodes": 1}).path)
    assert len(paths) == 2


@pytest.mark.parametrize(
    ("part", "variable"),
    [("model", name) for name in ("FORWARD", "BRANCH", "BACKWARD")]
    + [("method", name) for name in ("STATE", "TESTING", "MANY")],
)
def test_a_probe_sees_a_change_of_one_percent_in_its_own_part_alone(quick, monkeypatch, part, variable):
    before = probes(quick | METHOD)
    assert [one["precision"] for one in before.values()] == ["float64"] * 2
    monkeypatch.setenv(variable, "1.01")
    assert [name for name, one in probes(quick | METHOD).items() if not agree(before[name], one)] == [part]


@pytest.mark.parametrize("limits", [("100", "1"), ("10", "5")])
def test_a_probe_sees_a_limit_on_the_gradient(quick, monkeypatch, limits):
    clipped = '(g := task.inner.gradient(w0)) * (setting("LIMIT") / g.norm(dim=1, keepdim=True)).clamp(max=1)'
    edit("mine", "task.inner.gradient(w0)", clipped)
    found = []
    for limit in (*limits, limits[0]):
        monkeypatch.setenv("LIMIT", limit)
        found.append(probes(quick | METHOD)["method"])
    assert not agree(found[0], found[1]) and agree(found[0], found[2])


def test_a_model_with_extra_state_trains_and_is_found_again(quick, mine):
    mine.Net.get_extra_state, mine.Net.set_extra_state = lambda _: {"version": 1}, lambda *_: None
    first = metasplit.train(**quick)
    assert metasplit.train(**quick).path == first.path and metasplit.evaluate(first)["test"] == first.results["test"]


def test_a_changed_model_is_pretrained_again_and_a_changed_method_is_not(quick, mine, monkeypatch, caplog):
    caplog.set_level("INFO")
    settings = quick | METHOD | PRETRAINING
    changes = [
        (lambda: None, 1),
        (lambda: monkeypatch.setenv("STATE", "2"), 1),
        (lambda: edit("my_helper", "1.0", "2.0"), 1),
        (lambda: edit("mine", "share=1.0", "share=0.5"), 1),
        (lambda: monkeypatch.setattr(mine, "STEP", 3.0), 1),
        (lambda: monkeypatch.setenv("FORWARD", "2"), 2),
        (lambda: edit("my_helper", "tanh", "asinh"), 3),
        (lambda: monkeypatch.setattr(mine, "SLOPE", 0.2), 4),
    ]
    paths = set()
    for change, expected in changes:
        change()
        paths.add(metasplit.train(**settings).path)
        assert pretrainings() == expected
    metasplit.train(**quick | PRETRAINING, method="protonet")
    assert (len(paths), pretrainings()) == (len(changes), 4)
    assert "has these settings but had another method" in caplog.text


def test_a_branch_that_no_probe_takes_names_the_run_and_a_comment_does_not(quick):
    first = metasplit.train(**quick)
    edit("mine", "class Net(nn.Module):", "def unrelated(): pass\n\nclass Net(nn.Module):  # a remark")
    assert metasplit.train(**quick).path == first.path
    edit("mine", "    return float(os", "    if name == 'RARE':\n        return 2\n    return float(os")
    assert metasplit.train(**quick).path != first.path


def test_a_file_edited_after_its_import_is_not_taken_for_the_new_code(quick, mine, caplog):
    first = metasplit.train(**quick)
    write("mine", CODE.replace("        if path:", "        if path and path != 'none':"))
    assert metasplit.train(**quick).path == first.path and "edited after it was imported" in caplog.text
    importlib.reload(mine)
    assert metasplit.train(**quick).path != first.path


def test_code_without_a_file_goes_by_what_it_does(quick):
    paths = []
    for code in (CODE, "\nunrelated = object()\n" + CODE, CODE.replace("x.sin()", "x.cos()")):
        module = sys.modules["mine"] = types.ModuleType("mine")
        exec(code, vars(module))
        paths.append(metasplit.train(**quick).path)
    assert paths[0] == paths[1] != paths[2]


def test_other_rounding_finds_the_run_its_pretraining_and_its_weights(quick, monkeypatch):
    settings = quick | METHOD | PRETRAINING
    first = metasplit.train(**settings)
    for name in ("FORWARD", "STATE"):
        monkeypatch.setenv(name, "1.0000002")
    assert metasplit.train(**settings).path == first.path
    assert metasplit.train(**settings | {"eval.episodes": 3}).results["resumed_from_step"] == 1
    other = metasplit.train(**settings | {"steps": 2})
    assert other.results["probes"] != first.results["probes"] and pretrainings() == 1


def test_another_instruction_set_and_thread_count_find_the_run(quick):
    settings = quick | {"method": "maml", "method.rule": "mine.Mine"}
    metasplit.train(**settings)
    other = ENVIRONMENT | {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", "import sys; from metasplit.commands.main import main; main(sys.argv[1:])"]
    done = subprocess.run([*command, "train", *arguments(settings)], env=other, capture_output=True, text=True)
    assert "already done" in done.stdout + done.stderr, done.stderr


def test_a_probe_leaves_the_global_generators_alone_and_does_not_depend_on_them(quick, mine):
    edit(
        "mine",
        "torch.zeros(4, 1, 1))\n        self.frozen",
        "torch.tensor(np.random.rand(4, 1, 1)))\n        self.frozen",
    )
    random.seed(1)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = probes(quick)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    np.random.rand()
    assert probes(quick | {"seed": 3, "precision": "float64"}) == first


def test_code_that_needs_float32_is_probed_in_it(quick, monkeypatch):
    edit("mine", "self.conv(x)", "self.conv(x.float())")
    first = metasplit.train(**quick)
    assert first.results["probes"]["model"]["precision"] == "float32" and metasplit.train(**quick).path == first.path
    monkeypatch.setenv("FORWARD", "1.01")
    assert metasplit.train(**quick).path != first.path


def test_code_that_cannot_be_probed_trains_and_is_never_reused(quick, caplog):
    edit("mine", "        testing =", "        assert task.inner.backbone.inputs.ndim == 5\n        testing =")
    first, second = (metasplit.train(**quick | METHOD | PRETRAINING) for _ in range(2))
    assert first.path != second.path and second.results["resumed_from_step"] == 0 and pretrainings() == 1
    assert "The method fails on the small task" in caplog.text
    assert metasplit.train(extend=first, steps=2).results["resumed_from_step"] == 1


def test_a_model_that_the_user_keeps_is_left_as_it_was(quick, mine):
    kept = mine.Net()
    mine.kept, before = lambda: kept, {name: value.clone() for name, value in kept.state_dict().items()}
    probes(quick | {"model._target_": "mine.kept"})
    torch.testing.assert_close(kept.state_dict(), before, rtol=0, atol=0)
    assert kept.conv.weight.requires_grad


def test_evaluate_warns_of_changed_code_and_extend_refuses_it(quick, monkeypatch):
    run = metasplit.train(**quick | METHOD)
    same = metasplit.evaluate(run)
    assert same["warnings"] == []
    for variable, part, name in (("TESTING", "method", "mine.Mine"), ("FORWARD", "model", "mine.Net")):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "2")
            changed = metasplit.evaluate(run)
            assert changed["warnings"] == [f"The code of {name} has changed since this run was trained."]
            assert changed["path"] != same["path"]
            with pytest.raises(MetasplitError, match=rf"its {part}\.source has changed"):
                metasplit.train(extend=run, steps=2)


def test_runs_are_compared_by_what_their_code_does(quick, monkeypatch):
    def train(folder, **keys):
        return metasplit.train(**quick | METHOD | keys, out=folder).results

    same = [train("a"), train("a", **{"method.args.share": 2})]
    monkeypatch.setenv("FORWARD", "1.0000002")
    same.append(train("b", seed=1))
    assert same[2]["identity"]["model.behaviour"] != same[0]["identity"]["model.behaviour"]
    first, tuned, other_seed = comparable_identities(same)
    assert first == other_seed | {"seed": 0} and tuned == first | {"method.args.share": 2}
    for variable, key in (("STATE", "method.behaviour"), ("FORWARD", "model.behaviour")):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "2")
            first, _, other_seed, changed = comparable_identities([*same, train("c", seed=2)])
        assert first == other_seed | {"seed": 0}
        assert [name for name in changed if changed[name] != first[name]] == ["seed", key]


def test_the_report_pools_seeds_of_one_behaviour_alone(quick, monkeypatch):
    for seed, value in enumerate("1122"):
        monkeypatch.setenv("FORWARD", value)
        metasplit.train(**quick, seed=seed)
    rows = metasplit.report().rows
    assert sorted(sorted(row.chosen.runs) for row in rows) == [[0, 1], [2, 3]]


def test_a_run_without_a_probe_is_not_reused_and_still_opens(quick, cli, monkeypatch, caplog):
    settings = quick | METHOD | PRETRAINING | {"outer.schedule": "constant", "eval.every": 1}
    with monkeypatch.context() as release:  # which recorded a hash of the whole file, and nothing else
        release.setattr("metasplit.training.provenance.with_behaviour", lambda identity, components: (identity, {}))
        release.setattr(
            "metasplit.config.identity.source_digest", lambda _: hashlib.sha256(CODE.encode()).hexdigest()[:16]
        )
        old = metasplit.train(**settings)
    caplog.set_level("INFO")
    assert metasplit.train(**settings | {"eval.episodes": 3}).results["resumed_from_step"] == 0
    assert metasplit.train(**settings).path != old.path and pretrainings() == 2
    assert "has no record of what your code did" in caplog.text

    assert metasplit.evaluate(old)["warnings"] == []
    cli("export", f"run={old.path}", "output=exported")
    started = metasplit.train(**quick | METHOD | {"steps": 0}, init_from="exported")
    assert started.results["test"] == old.results["test"]
    longer = metasplit.train(extend=old, steps=2)
    assert longer.results["resumed_from_step"] == 1 and metasplit.train(extend=old, steps=2).path == longer.path
    assert metasplit.train(**settings | {"steps": 2}).path != longer.path
    edit("mine", "0.1, 1.0", "0.2, 1.0")
    assert "has changed" in metasplit.evaluate(old)["warnings"][0]
    with pytest.raises(MetasplitError, match=r"model\.source has changed"):
        metasplit.train(extend=old, steps=3)


def test_the_report_tunes_an_own_method_and_pools_seeds_of_other_rounding(quick, monkeypatch):
    for seed, value in enumerate(["1", "1.0000002"]):
        monkeypatch.setenv("FORWARD", value)
        for share in (1, 2):
            metasplit.train(**quick | METHOD | {"method.args.share": share}, seed=seed, out=f"runs/{seed}")
    (row,) = metasplit.report().rows
    assert [sorted(trial.runs) for trial in row.trials] == [[0, 1], [0, 1]]


def with_activation():
    activation = getattr(torch.nn, os.environ["ACTIVATION"])()
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8, 8), torch.nn.BatchNorm2d(2), activation, torch.nn.Flatten())


def test_another_kind_of_layer_is_seen_though_the_probes_pictures_do_not_tell_it_apart(tiny, monkeypatch):
    settings, probes = compose(tiny | {"model._target_": f"{__name__}.with_activation"}), []
    for name in ("ReLU", "ReLU", "ReLU6"):
        monkeypatch.setenv("ACTIVATION", name)
        probes.append(probes_of(settings, torch.device("cpu"))["model"])
    assert agree(probes[0], probes[1]) and not agree(probes[0], probes[2])
