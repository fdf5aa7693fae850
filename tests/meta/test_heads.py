"""The ridge head, the fixed feature length and the baselines, against plain Conv-4 and the plain formulas."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch.func import functional_call

import metasplit
from metasplit.config.components import algorithm_of
from metasplit.config.composition import compose
from metasplit.config.identity import identity_of
from metasplit.errors import MetasplitError
from metasplit.meta import ridge
from metasplit.meta.diagnostics import diagnose_features
from metasplit.meta.solver import hessian_product
from metasplit.models.kernels.portable import PortableKernels
from metasplit.models.plain_conv4 import plain_conv4
from metasplit.models.transforms import Transforms
from tests.helpers import FREE, compute_of, confidences_like, relative_error, workload_of, write_classes

WAY, LAM = 3, 0.07
EXACT = {"precision": "float64", "meta_batch": 2, "inner.batch": None, "outer.learn_head": True, "lam": LAM}
RIDGE = {"inner.optimizer": "ridge"}
BLURRED = {"model.feature_blur": True, "data.size": 48}
ARMS = ["train-val", "train-train-implicit", "train-train"]
BODY = plain_conv4(WAY, 16, 3, 16)[:-1]


@pytest.fixture(scope="session")
def tiny(tiny):
    return tiny | FREE


def blur_layers(filters, side):
    return Transforms(blurred_side=side).layers(torch.zeros(filters * side**2))[0]


def backbone(weights, images):
    own = {name: value for name, value in weights.items() if not name.startswith("head")}
    return functional_call(BODY, own, images.permute(0, 3, 1, 2).contiguous().double() / 255)


def features(weights, support, queries, length):
    both = backbone(weights, support), backbone(weights, queries)
    return both if length is None else [length * F.normalize(one - both[0].mean(0)) for one in both]


def primal_ridge(x, labels, lam, start, mean=0):
    system = x.T @ x / len(x) + lam * torch.eye(x.shape[1], dtype=x.dtype)
    return torch.linalg.solve(system, x.T @ (F.one_hot(labels).double() - mean) / len(x) + lam * start.T).T


def squared(outputs, labels):
    return (outputs - F.one_hot(labels)).square().sum(1).mean() / 2


class Case:
    """A workload at random parameters, which `plain(learned, support, labels, queries, labels)` describes."""

    def __init__(self, settings):
        self.workload = workload = workload_of(settings)
        start = workload.step.initial_state().w0
        self.parameters = start + 0.05 * torch.randn_like(start)
        if not workload.components.algorithm.head.takes_steps:
            workload.step.unpack(self.parameters).weights["head.bias"].zero_()

    def check_gradient(self, plain):
        step, (inner, outer) = self.workload.step, self.workload.components.algorithm.splits[0]
        inner, outer = (slice(window.start, window.start + window.size) for window in (inner, outer))
        leaf = self.parameters.clone().requires_grad_()
        tasks = zip(*step.tasks([0, 1]), strict=True)
        losses = [plain(step.unpack(leaf), x[inner], y[inner], x[outer], y[outer]) for x, y in tasks]
        (expected,) = torch.autograd.grad(sum(losses) / 2, leaf)
        found, figures = step.gradient(self.parameters, 0, diagnose=True)
        assert relative_error(found, expected) < 1e-8
        return figures

    def check_scores(self, plain):
        workload, count = self.workload, WAY * self.workload.settings.shot
        tasks = zip(*workload.episodes.draw("test", 0, range(2), workload.test.shape), strict=True)
        learned = workload.step.unpack(self.parameters.clone().requires_grad_())
        expected = [plain(learned, x[:count], y[:count], x[count:], y[count:]).item() for x, y in tasks]
        assert workload.test.score(self.parameters, range(2))["loss"] == pytest.approx(expected, 1e-8)


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize(
    ("length", "chunk", "kernels"), [(None, 1, "native"), (2.0, 1, "native"), (2.0, 2, "native"), (2.0, 2, "portable")]
)
def test_each_ridge_arm_has_the_gradient_and_the_scores_of_the_primal_formula(tiny, arm, length, chunk, kernels):
    def plain(learned, support, labels, queries, answers, penalised=False):
        start = learned.weights["head.weight"]
        inner, outer = features(learned.weights, support, queries, length)
        mean = 1 / WAY if length else 0
        head = primal_ridge(inner, labels, LAM, start, mean)
        return squared(outer @ head.T + mean, answers) + penalised * LAM / 2 * (head - start).square().sum()

    case = Case(
        tiny
        | EXACT
        | RIDGE
        | {"method": arm, "model.feature_length": length, "compute": {"chunk": chunk, "kernels": kernels}}
    )
    figures = case.check_gradient(lambda *task: plain(*task, penalised=arm == "train-train"))
    assert figures["stationarity"] < 1e-10
    case.check_scores(plain)


@pytest.mark.parametrize("side", [1, 2, 5])
def test_the_blur_is_scipys_binomial_filter(side):
    maps = torch.randn(2, 4, side, side, dtype=torch.float64)
    expected = ndimage.convolve(maps.numpy(), np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16, mode="nearest")
    for found in (
        Transforms(blurred_side=side).apply(maps.flatten(1), None),
        blur_layers(4, side).double()(maps.flatten(1)),
    ):
        torch.testing.assert_close(found, torch.from_numpy(expected).flatten(1))


@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_blurred_features_have_the_gradient_and_the_scores_of_the_plain_layers(tiny, kernels):
    def plain(learned, support, labels, queries, answers):
        inner, outer = map(blur_layers(16, 3).double(), features(learned.weights, support, queries, None))
        return squared(outer @ primal_ridge(inner, labels, LAM, learned.weights["head.weight"]).T, answers)

    case = Case(tiny | EXACT | RIDGE | BLURRED | {"method": "train-val", "compute.kernels": kernels})
    case.check_gradient(plain)
    case.check_scores(plain)


def test_inner_steps_see_the_blurred_features(tiny):
    case = Case(tiny | EXACT | BLURRED)
    (x,), (y,) = batch = case.workload.step.tasks([0])
    meta_model, leaf = case.workload.components.meta_model(WAY), case.parameters.clone().requires_grad_()
    weights = meta_model.layout.unflatten(leaf)
    logits = F.linear(blur_layers(16, 3).double()(backbone(weights, x)), weights["head.weight"], weights["head.bias"])
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, y), leaf)
    assert relative_error(meta_model.objective(*batch).gradient(case.parameters[None])[0], expected) < 1e-8


def test_a_rule_of_ones_own_gets_the_ridge_head_from_adapt(tiny):
    own = {"method": {"name": "own", "rule": "metasplit.meta.Method", "split": "holdout"}, "model.feature_length": 1}
    case = Case(tiny | EXACT | RIDGE | own | {"method": "train-val"})
    found, expected = (
        one.step.gradient(case.parameters, 0)[0] for one in (workload_of(tiny | EXACT | RIDGE | own), case.workload)
    )
    assert relative_error(found, expected) < 1e-9


@pytest.mark.parametrize("method", [*ARMS, "protonet", "r2d2"])
def test_a_solved_head_takes_each_image_through_the_backbone_once_each_way(tiny, monkeypatch, method):
    seen = {"conv": 0, "conv_input_grad": 0}
    for name in seen:

        def counted(self, x, weight, name=name, kernel=getattr(PortableKernels, name)):  # noqa: B008
            seen[name] += len(x) * (x.shape[-1] == 8)
            return kernel(self, x, weight)

        monkeypatch.setattr(PortableKernels, name, counted)
    settings = {"method": method, "meta_batch": 1, "compute.kernels": "portable"}
    workload = workload_of(tiny | RIDGE | settings | {"model.feature_length": 1 if method in ARMS else None})
    workload.step.gradient(workload.step.initial_state().w0, 0)
    assert seen == dict.fromkeys(seen, WAY * 6)


def test_each_task_may_have_its_own_penalty_and_a_failed_solve_is_not_finite():
    x, y = torch.randn(2, 3, 5), torch.randn(2, 3, 2)
    torch.testing.assert_close(ridge(x, y, 0.1)[0], ridge(x, y, torch.tensor([0.1, 5.0]))[0])
    assert ridge(x, y, torch.tensor([0.1, -99.0])).isnan().flatten(1).all(1).tolist() == [False, True]


@pytest.mark.parametrize(("arm", "ratio"), [*((arm, 0.5) for arm in ARMS), ("train-val", 0)])
def test_on_linear_tasks_ridge_is_where_the_inner_loop_converges(arm, ratio):
    settings = EXACT | {"data": "linear", "data.dim": 4, "method": arm, "split_ratio": ratio, "lam": 1.0}
    w0 = torch.randn(4, dtype=torch.float64)
    exact, steps = (workload_of(settings | inner).step.gradient(w0, 0)[0] for inner in (RIDGE, {"inner.steps": 200}))
    assert relative_error(exact, steps) < 1e-8


def fixed_length_loss(weights, support, queries, answers, length=3.0):
    return F.cross_entropy(
        F.linear(features(weights, support, queries, length)[1], weights["head.weight"], weights["head.bias"]), answers
    )


@pytest.mark.parametrize("chunk", [1, 2])
def test_gradient_steps_at_a_fixed_length_centre_the_queries_on_the_support(tiny, chunk):
    def plain(learned, support, labels, queries, answers):
        weights = learned.weights
        for _ in range(2):
            loss = fixed_length_loss(weights, support, support, labels)
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: value - 0.04 * slope for (name, value), slope in zip(weights.items(), slopes, strict=True)}
        return fixed_length_loss(weights, support, queries, answers)

    case = Case(tiny | EXACT | {"method": "maml", "lam": 0, "model.feature_length": 3} | compute_of(chunk))
    case.check_gradient(plain)
    case.check_scores(plain)


def test_hessian_products_at_a_fixed_length(tiny):
    case = Case(tiny | EXACT | {"method": "train-val", "model.feature_length": 3})
    (x,), (y,) = batch = case.workload.step.tasks([0])
    meta_model, direction = case.workload.components.meta_model(WAY), torch.randn_like(case.parameters)
    _, expected = torch.autograd.functional.vhp(
        lambda vector: fixed_length_loss(meta_model.layout.unflatten(vector), x, x, y), case.parameters, direction
    )
    found = hessian_product(meta_model.objective(*batch), case.parameters[None])(direction[None])
    assert relative_error(found[0], expected) < 1e-8


def test_the_centre_follows_weights_that_change_in_place(tiny):
    case = Case(tiny | EXACT | {"model.feature_length": 3})
    examples, weights = (
        case.workload.components.meta_model(WAY).objective(*case.workload.step.tasks([0])),
        case.parameters[None],
    )
    examples.features(weights)
    torch.testing.assert_close(examples.features(weights.add_(0.1)), examples.features(weights.clone()))


def test_the_fused_features_can_be_differentiated_again_and_twice(tiny):
    case = Case(tiny | EXACT)
    (x,), _ = batch = case.workload.step.tasks([0])
    meta_model, direction = case.workload.components.meta_model(WAY), torch.randn_like(case.parameters)

    def derivatives(function):
        leaf = case.parameters.clone().requires_grad_()
        value = function(leaf).pow(3).sum() + leaf.square().sum()
        first, second = (torch.autograd.grad(value, leaf, retain_graph=True)[0] for _ in range(2))
        (slope,) = torch.autograd.grad(value, leaf, create_graph=True)
        return torch.stack([first, second, torch.autograd.grad(slope, leaf, direction)[0]])

    assert case.workload.hardware.kernels == "native"
    found = derivatives(lambda leaf: meta_model.objective(*batch).features(leaf[None]))
    torch.testing.assert_close(found, derivatives(lambda leaf: backbone(meta_model.layout.unflatten(leaf), x)))


@pytest.mark.parametrize("length", [None, 2.0])
def test_protonet_is_the_softmax_of_squared_distances(tiny, length):
    def plain(learned, support, labels, queries, answers):
        inner, outer = features(learned.weights, support, queries, length)
        means = torch.stack([inner[labels == label].mean(0) for label in range(WAY)])
        return F.cross_entropy(-0.5 * (outer[:, None] - means).square().sum(2), answers)

    settings = {"method": "protonet", "method.args.scale": 0.5, "lam": 0, "model.feature_length": length}
    case = Case(tiny | EXACT | settings | {"train_queries": 2})
    assert (case.workload.components.algorithm.n1, case.workload.components.algorithm.n2) == (5 * WAY, 2 * WAY)
    case.check_gradient(plain)
    case.check_scores(plain)


def test_r2d2_is_a_scaled_ridge_head_with_a_learned_penalty(tiny):
    def plain(learned, support, labels, queries, answers):
        inner, outer = (F.pad(one, (0, 1), value=1) for one in features(learned.weights, support, queries, None))
        lam, scale = LAM * learned.state["log_lam_factor"].exp(), 3 * learned.state["log_scale_factor"].exp()
        return F.cross_entropy(scale * outer @ primal_ridge(inner, labels, lam, torch.zeros(WAY, 17)).T, answers)

    case = Case(tiny | EXACT | {"method": "r2d2", "method.args.scale": 3} | compute_of(2))
    case.check_gradient(plain)
    case.check_scores(plain)


def test_meta_sgd_learns_a_rate_for_each_weight(tiny):
    def loss(vector, images, labels):
        weights = layout.unflatten(vector)
        logits = F.linear(backbone(weights, images), weights["head.weight"], weights["head.bias"])
        return F.cross_entropy(logits, labels)

    def plain(learned, support, labels, queries, answers):
        weights = layout.flatten(learned.weights)
        for _ in range(2):
            (slope,) = torch.autograd.grad(loss(weights, support, labels), weights, create_graph=True)
            weights = weights - (0.03 + learned.state["rate_offsets"]) * slope
        return loss(weights, queries, answers)

    case = Case(tiny | EXACT | {"method": "meta-sgd", "lam": 0, "inner.lr": 0.03})
    layout = case.workload.components.meta_model(WAY).layout
    case.check_gradient(plain)
    case.check_scores(plain)


@pytest.mark.parametrize(
    "change",
    [
        RIDGE | {"model.feature_length": 1},
        {"method": "train-val", "model.feature_length": 4},
        RIDGE | {"model._target_": "tests.own_code.Net", "model.head": "fc", "model.feature_length": 1},
        {"method": "r2d2"},
        RIDGE | BLURRED | {"model.feature_length": 1},
        RIDGE | BLURRED | {"model.feature_length": 1, "model.prior_images": 6},
        {"model.prior_images": 6},
    ],
    ids=str,
)
def test_predict_and_the_adapted_module_agree_and_are_inductive(tiny, pictures, change):
    run = metasplit.train(**tiny | change | {"steps": 1})
    if "data.size" in change:  # so that neither side has to resize
        pictures = {"test": {name: images.repeat(3, 1).repeat(3, 2) for name, images in pictures["test"].items()}}
    support = {name: images[: 2 + index] for index, (name, images) in enumerate(pictures["test"].items())}
    write_classes(Path("support"), support)
    write_classes(Path("query"), {name: images[-2:] for name, images in pictures["test"].items()})
    predictions = metasplit.predict(run, "support", "query")

    def floats(groups):
        return torch.cat([torch.as_tensor(images) for images in groups]).permute(0, 3, 1, 2) / 255

    module = run.adapt(floats(support.values()), [name for name, images in support.items() for _ in images])
    queries = floats(images[-2:] for images in pictures["test"].values())
    logits = torch.cat([module(one) for one in queries.split(1)])
    confidences, best = confidences_like(predictions[0].confidence, logits), logits.argmax(1)
    assert [one.label for one in predictions] == [module.classes[index] for index in best]
    assert [one.confidence for one in predictions] == pytest.approx(confidences, abs=1e-3)
    assert all(type(layer).__module__.startswith(("torch", "tests")) for layer in module.modules())
    diagnostics = run.results["diagnostics"]
    assert 1 < diagnostics["effective_rank"] < 16
    if "model.feature_length" in change:
        assert diagnostics["feature_norm"] == pytest.approx(change["model.feature_length"], 1e-4)


def test_baseline_is_pretraining_and_a_ridge_head_whatever_steps_says(tiny):
    settings = tiny | {"pretrain.epochs": 2, "pretrain.batch": 8}
    run = metasplit.train(**settings | {"method": "baseline"})
    same = metasplit.train(**settings | RIDGE | {"steps": 0, "lam": 0.03, "model.feature_length": 1})
    assert (run.results["tasks"], run.results["test"]) == (0, same.results["test"]) and run.results["images_seen"] > 0
    assert metasplit.train(**settings | {"method": "baseline", "steps": 0}).path == run.path
    with pytest.raises(MetasplitError, match="no episodes"):
        metasplit.train(extend=run.path, steps=5)


@pytest.mark.parametrize(("method", "inner"), [("protonet", {}), ("r2d2", {}), ("meta-sgd", {}), ("train-val", RIDGE)])
def test_a_meta_learner_learns_with_each_head(method, inner):
    net = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, WAY))
    learner = metasplit.MetaLearner(net, method, inner={"optimizer": "ridge"} if inner else None)
    optimizer, y, losses = torch.optim.Adam(learner.parameters(), 0.03), torch.arange(WAY).repeat(16, 4), []
    for _ in range(40):
        x = torch.randn(16, 12, 8)
        x[..., :2] = x[..., :2] / 10 + torch.randn(16, WAY, 2).repeat(1, 4, 1)  # the other six are noise
        optimizer.zero_grad()
        losses.append(learner.backward(x[:, :6], y[:, :6], x[:, 6:], y[:, 6:])["loss"])
        optimizer.step()
    assert sum(losses[-5:]) < 0.85 * sum(losses[:5])
    with pytest.raises(MetasplitError, match="squared loss"):
        metasplit.MetaLearner(net, inner={"optimizer": "ridge"}, loss=F.cross_entropy)


def test_effective_rank_is_that_of_the_singular_values():
    x = torch.randn(2, 7, 5, dtype=torch.float64) + 3
    values, figures = torch.linalg.svdvals(x - x.mean(1, keepdim=True)), diagnose_features(x)
    torch.testing.assert_close(figures["effective_rank"], values.square().sum(1).square() / values.pow(4).sum(1))
    assert diagnose_features(torch.ones(1, 3, 4)) == {"effective_rank": 0, "feature_norm": 2}


def identity(**settings):
    composed = compose(settings)
    return identity_of(composed, algorithm_of(composed), "data", None).entries


def test_a_run_is_named_by_the_keys_that_it_reads():
    unread = {"inner.steps": 9, "inner.lr": 1, "inner.batch": 2, "eval.inner_steps": 3, "cg.steps": 7}
    for settings in (RIDGE | {"method": "train-val"}, {"method": "protonet"}):
        assert identity(**settings) == identity(**settings | unread)
    assert identity(method="protonet", **RIDGE) == identity(method="protonet")
    assert identity(method="train-val", split_ratio="shot") == identity(method="train-val", split_ratio=0.83)
    new = identity(method="train-val", train_shot=2, train_queries=7, split_ratio="shot", model={"feature_length": 2})
    assert [new[key] for key in ("n1", "n2", "train_shot", "train_queries", "model.feature_length")] == [
        10,
        35,
        2,
        7,
        2,
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (RIDGE | {"method": "reptile"}, "needs a penalty"),
        (RIDGE | {"method": "maml"}, "Set inner.optimizer=sgd"),
        ({"train_queries": 9}, "Lower shot or train_queries"),
        ({"split_ratio": "shots"}, "or shot"),
        ({"method": "protonet", "method.args.scale": 0}, "scale must be above 0"),
        ({"model.feature_length": 0}, "above 0"),
        ({"model.prior_images": -1}, "model.prior_images"),
    ],
    ids=str,
)
def test_refusals(tiny, change, message):
    with pytest.raises(MetasplitError, match=message):
        metasplit.train(**tiny | change)
