"""`model.prior_images`, against PyTorch's plain layers and against batches that really hold the prior's images."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import metasplit
from metasplit.models.conv4 import Conv4, conv4_kernels
from metasplit.models.plain_conv4 import plain_conv4
from metasplit.models.prior import Prior, statistics_over
from metasplit.models.resnet12 import resnet12
from metasplit.runs.checkpoint import Checkpoint
from metasplit.runs.export import export_run
from metasplit.runs.folder import RunFolder
from metasplit.runs.migration import completed
from tests.helpers import FREE, relative_error, workload_of

FILTERS, SIZE, IMAGES = 16, 32, 7
PRIOR = {"model.prior_images": IMAGES, "model.feature_length": 1, "inner.optimizer": "ridge"}


def images(*count):
    return torch.randint(256, (*count, SIZE, SIZE, 3), dtype=torch.uint8)


def floats(pixels):
    return pixels.permute(0, 3, 1, 2).double() / 255


def conv4(kernels="portable", chunk=1):
    """With weights of both signs, since the fast path moves the sign of γ."""
    model = Conv4(FILTERS, 3, SIZE, torch.float64, conv4_kernels(kernels, FILTERS, 3, torch.float64, chunk), IMAGES)
    return model, {name: torch.randn_like(value).double() for name, value in model.initial_weights(2, 0).items()}


def plain_features(weights, prior, support, queries):
    """By the raw moments, which pool by a weighted mean."""
    x, share = floats(torch.cat([support, queries])), IMAGES / (IMAGES + len(support))
    for k in (1, 2, 3, 4):
        z = F.conv2d(x, weights[f"conv{k}.weight"], padding=1).permute(0, 2, 3, 1)
        own, (mean, variance) = z[: len(support)], (prior[f"norm{k}.running_{name}"] for name in ("mean", "var"))
        first = share * mean + (1 - share) * own.mean((0, 1, 2))
        second = share * (variance + mean**2) + (1 - share) * own.square().mean((0, 1, 2))
        z = (z - first) / (second - first**2 + 1e-5).sqrt() * weights[f"norm{k}.weight"] + weights[f"norm{k}.bias"]
        x = F.max_pool2d(z.relu().permute(0, 3, 1, 2), 2)
    return x[len(support) :].flatten(1)


def test_pooling_gives_the_statistics_of_all_the_images():
    earlier, batch = 3 * torch.randn(4, 5, 6) + 1, torch.randn(3, 6)
    prior = Prior(20, statistics_over("norm", earlier.mean(1), earlier.var(1, correction=0)))
    together = torch.cat([earlier.flatten(0, 1), batch])
    found = prior.pooled("norm", batch.mean(0), batch.var(0, correction=0), 3)
    torch.testing.assert_close(found, (together.mean(0), together.var(0, correction=0)))


def measure_prior(model, weights, batches):
    with mock.patch("metasplit.models.prior.BATCHES", len(batches)):
        model.complete_fixed_state(weights, lambda index, count: batches[index])


def test_the_prior_is_what_plain_layers_see():
    (model, weights), batches = conv4(), images(3, 1, 5)
    measure_prior(model, weights, batches)
    network = plain_conv4(2, FILTERS, 3, SIZE).double()
    network.load_state_dict(weights)
    xs, expected = [floats(batch[0]) for batch in batches], {}
    for name, layer in network[:-1].named_children():
        if name.startswith("norm"):
            variance, mean = torch.var_mean(torch.cat(xs), (0, 2, 3), correction=0)
            expected |= {f"{name}.running_mean": mean, f"{name}.running_var": variance}
        xs = [layer(x) for x in xs]
    torch.testing.assert_close(model.fixed_state(), expected | {"feature_mean": torch.cat(xs).mean(0)})


@pytest.mark.parametrize("inductive", [False, True])
@pytest.mark.parametrize(("kernels", "tasks"), [("portable", 2), ("native", 1), ("native", 2)])
def test_the_features_and_their_gradient_are_the_plain_ones(kernels, tasks, inductive):
    model, weights = conv4(kernels, tasks)
    measure_prior(model, weights, images(2, 1, 5))
    each = {k: (v + 0.3 * torch.randn(tasks, *v.shape)).requires_grad_() for k, v in weights.items() if "head" not in k}
    support, queries = images(tasks, 4), images(tasks, 3)
    with_head = each | {"head.weight": weights["head.weight"].expand(tasks, -1, -1)}
    found = model.features(with_head, model.prepare(queries), model.prepare(support) if inductive else None)
    sources = support if inductive else queries
    expected = torch.stack(
        [
            plain_features({k: v[task] for k, v in each.items()}, model.fixed_state(), sources[task], queries[task])
            for task in range(tasks)
        ]
    )
    assert relative_error(found, expected) < 1e-9
    direction = torch.randn_like(found)
    gradients = (torch.autograd.grad(one, list(each.values()), direction) for one in (found, expected))
    assert all(relative_error(*pair) < 1e-7 for pair in zip(*gradients, strict=True))


def test_the_adapted_module_is_a_ridge_head_on_features_less_the_pooled_mean(tiny):
    run = metasplit.train(**tiny | PRIOR | {"data.size": SIZE, "precision": "float64", "lam": 0.3, "steps": 1})
    best, support, queries = Checkpoint.load(run.path / "best.pt"), images(4), images(3)
    own, new = (plain_features(best.learned.weights, best.fixed, support, some) for some in (support, queries))
    centre = (own.sum(0) + IMAGES * best.fixed["feature_mean"]) / (4 + IMAGES)
    own, new, labels = F.normalize(own - centre), F.normalize(new - centre), torch.tensor([0, 1, 0, 1])
    expected = new @ own.T @ torch.linalg.solve(own @ own.T + 4 * 0.3 * torch.eye(4), F.one_hot(labels).double() - 0.5)
    assert relative_error(run.adapt(floats(support), labels)(floats(queries)), expected) < 1e-6


@pytest.mark.parametrize("change", [{}, {"inner.optimizer": "sgd", "model.feature_length": None}], ids=str)
def test_it_changes_the_scores_and_travels_with_the_weights(tiny, change):
    run, without = (metasplit.train(**tiny | FREE | PRIOR | change | more) for more in ({}, {"model.prior_images": 0}))
    assert run.results["test"]["loss"] != pytest.approx(without.results["test"]["loss"], 1e-3)
    export_run(RunFolder(run.path), Path("exported"))
    for stored in (run, "exported"):
        found = metasplit.evaluate(stored, **{"data.root": tiny["data.root"]})
        assert found["test"]["loss"] == pytest.approx(run.results["test"]["loss"], 1e-6)


def test_it_is_measured_again_only_for_other_data_or_after_pretraining(tiny):
    def prior(run):
        return Checkpoint.load(run.path / "best.pt").fixed

    settings = tiny | PRIOR | {"outer.schedule": "constant"}
    first = metasplit.train(**settings | {"steps": 2})
    torch.testing.assert_close(prior(metasplit.train(**settings | {"steps": 3, "extend": first.path})), prior(first))
    again = settings | {"steps": 0, "init_from": first.path}
    assert metasplit.train(**again).results["test"] == first.results["test"]
    for change in ({"pretrain.epochs": 1}, {"data": "glyphs", "data.root": None, "data.channels": 3}):
        new = prior(metasplit.train(**again | change))
        assert relative_error(new["norm4.running_mean"], prior(first)["norm4.running_mean"]) > 1e-3
    assert not prior(metasplit.train(**tiny | {"steps": 0, "init_from": first.path}))


def test_pretraining_ignores_it_and_that_of_its_start(tiny):
    start = metasplit.train(**tiny | PRIOR | {"steps": 0})
    settings = tiny | {"steps": 0, "pretrain.epochs": 1, "init_from": start.path}
    with_it, without = metasplit.train(**settings | PRIOR), metasplit.train(**settings | {"out": "other"})
    torch.testing.assert_close(*(Checkpoint.load(run.path / "best.pt").learned for run in (with_it, without)))
    metasplit.train(**settings)
    assert len(list(Path("runs/pretraining").iterdir())) == 1


def test_a_prior_of_untrained_weights_gets_a_warning(tiny, caplog):
    metasplit.train(**tiny | PRIOR | {"steps": 0, "pretrain.epochs": 1})
    assert "untrained weights" not in caplog.text
    metasplit.train(**tiny | PRIOR | {"steps": 0})
    assert "untrained weights" in caplog.text


def test_another_model_says_that_it_ignores_what_the_recipe_sets_for_conv4(tiny, caplog):
    own = tiny | {"model._target_": "tests.own_code.Net", "model.head": "fc", "steps": 1}
    run = metasplit.train(**own | {"model.prior_images": 5, "model.feature_blur": True})
    assert "ignores model.feature_blur and model.prior_images" in caplog.text
    assert run.results["test"] == metasplit.train(**own | {"out": "other"}).results["test"]


RESNET = PRIOR | {"model": "resnet12", "lam": 0.1, "model.args.widths": [2, 3, 4, 5], "precision": "float64"}


def test_a_resnets_prior_counts_as_its_images_would(tiny):
    """Measured on the batch itself it changes nothing, and a smaller batch then moves towards the whole one."""
    model = workload_of(tiny | RESNET | {"model.prior_images": 10**9}).components.model
    weights, pixels = model.initial_weights(2, 0), images(1, 6)
    plain = resnet12(2, widths=[2, 3, 4, 5]).double()
    plain.load_state_dict(weights, strict=False)
    expected, one_task = plain[:-1](floats(pixels[0]))[None], {name: value[None] for name, value in weights.items()}
    queries, support = model.prepare(pixels[:, 2:]), model.prepare(pixels[:, :2])
    assert relative_error(model.features(one_task, queries, support), expected[:, 2:]) > 0.01

    model.complete_fixed_state(weights, lambda index, count: pixels)
    assert relative_error(model.features(one_task, model.prepare(pixels)), expected) < 1e-10
    assert relative_error(model.features(one_task, queries, support), expected[:, 2:]) < 1e-6
    assert relative_error(model.feature_mean(expected[:, :2]), expected.mean(1, keepdim=True)) < 1e-6


def test_a_resnets_adapted_module_has_the_same_pooled_statistics(tiny):
    model = workload_of(tiny | RESNET).components.model
    weights, support, queries = model.initial_weights(2, 0), images(1, 2), images(1, 3)
    weights["head.weight"] = torch.randn_like(weights["head.weight"])
    model.complete_fixed_state(weights, lambda index, count: images(1, 2))
    found = model.forward({k: v[None] for k, v in weights.items()}, model.prepare(queries), model.prepare(support))
    assert relative_error(model.as_module(weights, floats(support[0]))(floats(queries[0])), found[0]) < 1e-10


def test_a_resnets_prior_is_stored_and_one_that_was_ignored_stays_so(tiny, cli):
    run = metasplit.train(**tiny | RESNET | {"steps": 1})
    assert metasplit.evaluate(run)["test"] == run.results["test"]
    cli("export", f"run={run.path}", "output=exported")
    assert f"as if from {IMAGES} more images" in Path("exported/README.md").read_text(encoding="utf-8")
    again = metasplit.train(**tiny | RESNET | {"steps": 0, "init_from": run.path, "model.prior_images": 0})
    assert Checkpoint.load(run.path / "best.pt").fixed and not Checkpoint.load(again.path / "best.pt").fixed
    assert again.results["test"]["loss"] != pytest.approx(run.results["test"]["loss"], 1e-3)

    record = RunFolder(run.path).read(run.path / "run.json")
    earlier = record | {"identity": {k: v for k, v in record["identity"].items() if k != "model.prior_images"}}
    stored = record, earlier, {"settings": record["settings"], "fixed": {}}
    assert [completed(one)["settings"]["model"]["prior_images"] for one in stored] == [IMAGES, 0, 0]
