import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import metasplit
from metasplit.benchmark.contenders import PLAIN, disagreement, generic_weights, peers
from metasplit.benchmark.workload import Workload
from metasplit.config.components import algorithm_of, build_components, hardware_of
from metasplit.config.composition import CONFIGS, compose
from metasplit.config.settings import OuterSettings
from metasplit.data.open_episodes import open_episodes
from metasplit.errors import MetasplitError
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.objective import ModelObjective
from metasplit.runtime import hardware
from metasplit.training.optimizer import MUON_RATE, OuterState, outer_rate, outer_update
from tests.helpers import FREE, compute_of, relative_error, workload_of

METHODS = sorted(path.stem for path in (CONFIGS / "method").glob("*.yaml"))
EXACT = {"precision": "float64", "meta_batch": 5, "inner.batch": None, "inner.steps": 3, "data.size": 19}
EXACT |= {"outer.learn_head": True}


@pytest.mark.parametrize("method", ["train-train", "train-val"])
@pytest.mark.parametrize(
    ("kernels", "chunk"), [("native", 1), ("native", 2), ("portable", 1), ("portable", 2), ("portable", 7)]
)
def test_meta_gradients_and_scores_equal_the_plain_loops(tiny, method, kernels, chunk):
    workload = workload_of(tiny | FREE | EXACT | {"method": method, "compute.kernels": kernels, "compute.chunk": chunk})
    assert max(disagreement(workload).values()) < 1e-9
    w0, episodes = generic_weights(workload), workload.episodes.draw("test", 0, range(3), workload.test.shape)
    assert workload.test.score(w0, range(3))["loss"] == pytest.approx(
        peers(workload, w0)[PLAIN].test_losses(episodes), 1e-9
    )


def test_a_head_that_is_not_learned_is_left_out_of_both(tiny):
    assert max(disagreement(workload_of(tiny | FREE | EXACT | {"outer.learn_head": False})).values()) < 1e-9


@pytest.mark.parametrize("method", METHODS)
def test_the_kernels_agree_for_every_method_with_negative_scales(tiny, method):
    settings = tiny | EXACT | {"method": method, "meta_batch": 2, "inner.batch": 4}
    portable = workload_of(settings | compute_of(2))
    w0 = 0.3 * torch.randn_like(generic_weights(portable))
    expected = portable.step.gradient(w0, 0)[0]
    for chunk in (1, 2):
        native = workload_of(settings | {"compute.chunk": chunk})
        assert native.hardware.kernels == "native"
        assert relative_error(native.step.gradient(w0, 0)[0], expected) < 1e-9


@pytest.mark.parametrize("batch_norm", ["transductive", "inductive"])
def test_a_chunk_on_the_c_kernels_pretrains_trains_and_scores_as_single_tasks_do(tiny, batch_norm):
    settings = tiny | {"precision": "float64", "meta_batch": 5, "eval.batch_norm": batch_norm, "data.size": 19}
    settings |= {"inner.optimizer": "ridge", "model.feature_length": 1, "method": "train-val"}
    settings |= {"pretrain": {"epochs": 1, "batch": 16, "group": 4}}
    single, chunked = (metasplit.train(**settings, compute={"chunk": n}, out=f"{n}").results for n in (1, 3))
    assert chunked["kernels"] == "native"
    losses = ([entry["loss"] for entry in (*run["val_history"], run["test"])] for run in (chunked, single))
    assert next(losses) == pytest.approx(next(losses), 1e-8)


@pytest.mark.parametrize("method", ["anil", "fomaml", "train-val"])
@pytest.mark.parametrize(("batch", "chunk"), [(None, 1), (4, 2)])
def test_running_the_body_once_changes_nothing_where_only_the_head_adapts(tiny, monkeypatch, method, batch, chunk):
    settings = {"method": method, "method.adapt": "head", "lam": 0.3, "inner.batch": batch} | compute_of(chunk)
    workload = workload_of(tiny | EXACT | settings | {"meta_batch": 2})
    w0 = generic_weights(workload)
    fast = workload.step.gradient(w0, 0)[0], workload.test.score(w0, range(2))["loss"]
    monkeypatch.setattr(ModelObjective, "of_head", lambda self, w0: self)
    assert relative_error(fast[0], workload.step.gradient(w0, 0)[0]) < 1e-9
    assert fast[1] == pytest.approx(workload.test.score(w0, range(2))["loss"], 1e-9)


def test_anil_runs_the_body_as_often_at_ten_inner_steps_as_at_one(tiny, monkeypatch):
    calls, convolve = [], PortableKernels.conv
    monkeypatch.setattr(PortableKernels, "conv", lambda *arguments: calls.append(1) or convolve(*arguments))

    def convolutions(method, steps):
        workload = workload_of(tiny | {"method": method, "inner.steps": steps, "compute.kernels": "portable"})
        calls.clear()
        workload.step.gradient(generic_weights(workload), 0)
        return len(calls)

    assert convolutions("anil", 10) == convolutions("anil", 1) > 0
    assert convolutions("maml", 2) > convolutions("maml", 1)


def test_the_number_of_cores_changes_no_bit(tiny):
    one, three = (workload_of(tiny | {"method": "train-val", "meta_batch": 5, "compute.workers": n}) for n in (1, 3))
    with one.running(), three.running():
        assert torch.equal(*(workload.step.gradient(generic_weights(one), 0)[0] for workload in (one, three)))


@pytest.mark.parametrize(
    "change",
    [
        *({"method": method} for method in METHODS),
        {"inner.optimizer": "adam", "inner.batch": 4, "data.augment": True, "data.rotations": True},
        {"inner.optimizer": "adam-carried", "inner.batch": 4},
        {"method": "train-val", "cg.curvature": "gauss-newton", "eval.batch_norm": "inductive"},
        {"inner.optimizer": "ridge", "model.feature_length": 1},
        {"method": "train-val", "inner.optimizer": "ridge", "model.feature_length": 1, "eval.batch_norm": "inductive"},
        {"method": "train-val", "model.feature_length": 1},
    ],
    ids=str,
)
def test_a_meta_step_reads_nothing_back(tiny, change):
    """Tensors on the meta device have no values, so any read-back or branch on data raises."""
    settings = compose(tiny | {"compute.chunk": 2, "inner.batch": None, "cv.folds": 2} | change)
    components = build_components(settings, hardware.Hardware(torch.device("meta"), "float32", "portable"))
    workload = Workload(components, open_episodes(settings.data))
    workload.episodes.move_to(workload.hardware.device)
    state, figures = workload.step(workload.step.initial_state(), 0, diagnose=True)
    scores = workload.test.score_tasks(state.w0, *workload.episodes.draw("test", 0, [0, 1], workload.test.shape))
    assert all(value.is_meta for value in (*state, *figures.values(), *scores.values()))
    with pytest.raises(RuntimeError):
        float(figures["loss"])


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(settings, work):
    workload = workload_of(settings | {"compute.workers": 1, "compute.kernels": "portable", "meta_batch": 1})
    with PeakBytes() as memory:
        work(workload)
    return memory.peak


@pytest.mark.parametrize(("method", "flat"), [("train-train", True), ("train-val", True), ("maml", False)])
def test_memory_does_not_grow_with_inner_steps_unless_they_are_unrolled(tiny, method, flat):
    few, many = (
        peak_bytes(
            tiny | {"method": method, "inner.steps": steps},
            lambda workload: workload.step(workload.step.initial_state(), 0),
        )
        for steps in (3, 20 if flat else 6)
    )
    assert (many <= 1.1 * few) == flat


def test_memory_does_not_grow_with_test_episodes(tiny):
    few, many = (
        peak_bytes(tiny | {"eval.episodes": count}, lambda e: e.test(e.step.unpack(generic_weights(e))))
        for count in (4, 16)
    )
    assert many <= 1.01 * few


@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)])
def test_the_outer_update_matches_pytorchs_and_drops_non_finite_gradients(name, kind):
    weights = torch.randn(6, dtype=torch.float64, requires_grad=True)
    optimizer, state = kind([weights], lr=0.1), OuterState.start(weights.detach().clone())
    settings = OuterSettings(optimizer=name, clip=2.0)
    for gradient in torch.randn(8, 6, dtype=torch.float64):
        for spoilt in (torch.nan, torch.inf):
            state, _ = outer_update(state, gradient.index_fill(0, torch.tensor(0), spoilt), 0.1, settings)
        state, norm = outer_update(state, gradient, 0.1, settings)
        weights.grad = gradient.clone()
        assert norm == torch.nn.utils.clip_grad_norm_(weights, 2.0)
        optimizer.step()
    torch.testing.assert_close(state.w0, weights.detach(), rtol=1e-5, atol=1e-6)
    assert state.updates == 8


def test_schedules():
    rates = {
        name: [outer_rate(OuterSettings(lr=3, schedule=name), s, 3) for s in range(3)]
        for name in ("linear", "cosine", "constant")
    }
    assert rates == {"linear": pytest.approx([3, 2, 1]), "cosine": pytest.approx([3, 2.25, 0.75]), "constant": [3] * 3}


@pytest.mark.parametrize("change", [{}, {"compute.kernels": "portable"}, {"compute.chunk": 2}, {"model.filters": 5}])
def test_auto_precision_is_float32_wherever_it_runs_and_an_old_run_keeps_its_own(tiny, monkeypatch, change):
    monkeypatch.setattr(hardware, "_cpu_info", lambda: "flags: avx512_bf16 amx_bf16")
    settings = compose(tiny | {"data.size": 84} | change)
    assert hardware_of(settings).precision == "float32"
    assert hardware_of(settings, "bfloat16").precision == "bfloat16"


def test_without_a_compiler_the_run_says_so_and_goes_on(tiny, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    settings = tiny | {"model.filters": 112}
    assert hardware_of(compose(settings)).kernels == "portable"
    assert "no-such-compiler" in caplog.text
    with pytest.raises(MetasplitError, match="no-such-compiler"):
        hardware_of(compose(settings | {"compute.kernels": "native"}))


@pytest.mark.parametrize(("way", "shot", "batch"), [(5, 5, 10), (20, 1, 14), (20, 5, 40)])
def test_one_pass_of_minibatches_covers_the_whole_task(way, shot, batch):
    task = {"way": way, "shot": shot, "inner.steps": 3}
    method = algorithm_of(compose(task | {"inner.batch": "one-pass"}))
    assert (method.loop.batch, method.warnings()) == (batch, [])
    assert "only 15 of" in algorithm_of(compose(task | {"inner.batch": 5})).warnings()[0]


@pytest.mark.parametrize("data", ["tiered-imagenet", "folder"])
@pytest.mark.parametrize("method", METHODS)
def test_data_sets_without_their_own_tuning_have_the_defaults_of_mini_imagenet(data, method):
    borrowed, tuned = (compose({"data": name, "method": method, "recipe": "short"}) for name in (data, "mini-imagenet"))
    for key in ("steps", "lam", "inner", "outer", "cg", "eval"):
        assert getattr(borrowed, key) == getattr(tuned, key)


def test_the_distance_from_first_order_is_that_of_the_applied_gradient(tiny):
    settings = tiny | {"method": "train-val", "meta_batch": 1, "precision": "float64", "outer.learn_head": False}
    workload = workload_of(settings)
    w0 = workload.step.initial_state().w0
    gradient, figures = workload.step.gradient(w0, 0, diagnose=True)
    first_order, _ = workload_of(settings | {"cg.steps": 0}).step.gradient(w0, 0)
    assert not workload.step.unpack(gradient).weights["head.weight"].any()
    assert float(figures["distance_from_first_order"]) == pytest.approx(relative_error(gradient, first_order))


def test_all_methods_see_the_same_episodes_and_a_pool_cycles(tiny):
    first, second = (
        workload_of(tiny | {"method": method, "train_tasks": 3}) for method in ("train-train", "train-val")
    )
    assert torch.equal(first.step.tasks([0, 1, 2]).inputs, second.step.tasks([3, 4, 5]).inputs)


@pytest.mark.parametrize("method", ["train-train", "meta-sgd"])
@pytest.mark.parametrize("decay", [0, 0.5])
def test_outer_muon_evens_out_the_hidden_filters_steps_and_leaves_the_rest_to_adam(tiny, method, decay):
    moved, chosen = {}, {"method": method, "inner.steps": 1, "eval.inner_steps": 1, "precision": "float64"}
    for optimizer in ("adam", "muon"):
        workload = workload_of(tiny | chosen | {"outer.optimizer": optimizer, "outer.weight_decay": decay})
        step, start, rate = workload.step, generic_weights(workload), workload.settings.outer.lr
        with workload.running():
            gradient = step.unpack(step.gradient(start, 0)[0]).weights
            learned = step.unpack((start - step(OuterState.start(start), 0)[0].w0) / rate)
        moved[optimizer] = learned.weights | learned.state
    for name, found in moved["muon"].items():
        if name in ("conv2.weight", "conv3.weight", "conv4.weight"):
            u, _, v = torch.linalg.svd(gradient[name].flatten(1), full_matrices=False)
            along = u.T @ (found / MUON_RATE - decay * step.unpack(start).weights[name]).flatten(1) @ v.T
            assert relative_error(along, along.diag().diag()) < 1e-6
            assert 0.6 < along.diag().median() <= along.diag().max() < 1.25
        else:
            assert torch.equal(found, moved["adam"][name])
