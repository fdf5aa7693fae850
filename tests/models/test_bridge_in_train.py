"""What the bridge mends, in `train`: on threads, with tasks together, and in the stored run."""

import functools

import pytest
import timm
import torch
from torch import nn

import metasplit
from metasplit import MetasplitError
from metasplit.benchmark.contenders import generic_weights
from metasplit.training import trainer
from tests.helpers import relative_error, workload_of
from tests.models.layers import CACHES, LAYERS, REFUSED, Cached, Net, linear
from tests.models.modules import BRIEF

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")
OWN = {"model._target_": f"{__name__}.network", "model.head": "head", "precision": "float64", "outer.learn_head": True}
BY_OTHER_NAMES = {"model.head": "whole.1", "model.adapt": ["whole.0.3"], "model.feature_length": 2}


def network(layer):
    middle = Cached(layer) if layer in (*CACHES, "never") else (LAYERS | {k: v[0] for k, v in REFUSED.items()})[layer]()
    body = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4), middle, nn.Tanh())
    head = nn.Linear(4, 2)
    return Net(lambda net, x: net.whole(x), body=body, head=head, whole=nn.Sequential(body, head))


def tied_to_the_head():
    first, head = linear(), linear()
    first.weight = head.weight
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 4), first, head)


def settings_of(tiny, layer, **more):
    return tiny | OWN | BRIEF | {"meta_batch": 2, "model.args.layer": layer, "method": "maml"} | more


@pytest.mark.parametrize(
    ("layer", "compute"),
    [
        *((layer, {"compute.workers": 2}) for layer in ("tied", "in a list", "weight norm by a hook", *CACHES)),
        *((layer, {"compute.chunk": 2}) for layer in ("used twice", "weight norm", "in a dict")),
    ],
    ids=str,
)
def test_the_gradient_is_the_slope_of_the_loss(tiny, layer, compute):
    workload = workload_of(settings_of(tiny, layer, **compute))
    w0 = generic_weights(workload)
    step, gradient = 1e-6 * torch.randn_like(w0), workload.step.gradient(w0, 0)[0]
    ahead, behind = (workload.step.gradient(w0 + sign * step, 0, diagnose=True)[1]["loss"] for sign in (1, -1))
    assert float(gradient @ step) == pytest.approx(float(ahead - behind) / 2, rel=1e-5)
    assert all(value.any() for value in workload.step.unpack(gradient).weights.values())


@pytest.mark.parametrize(
    ("layer", "more"), [("tied", BY_OTHER_NAMES), ("without grad", {}), ("in train()", BY_OTHER_NAMES)], ids=str
)
def test_a_run_stores_each_weight_once_and_its_classifier_has_them(tiny, layer, more):
    run = metasplit.train(**settings_of(tiny, layer, steps=1) | more)
    saved = torch.load(run.path / "best.pt", weights_only=True)
    assert not any(name.startswith(("body.3", "whole.0.3", "whole.1")) for name in saved["fixed"])
    assert metasplit.evaluate(run)["test"] == run.results["test"]
    pixels, labels = torch.randint(256, (1, 6, 16, 16, 3), dtype=torch.uint8), torch.arange(6) % 3
    workload = workload_of(settings_of(tiny, layer) | more)
    meta_model = workload.components.meta_model(3)
    support = meta_model.objective(pixels, labels[None])
    weights = meta_model.adapt(torch.cat([value.flatten() for value in saved["weights"].values()]), support)
    images = pixels[0].permute(0, 3, 1, 2).double() / 255
    with torch.no_grad():
        assert relative_error(run.adapt(images, labels.tolist())(images), support.outputs(weights)[0]) < 1e-6


TIMM = {
    "levit": (
        "Levit",
        {"img_size": 28, "embed_dim": (8,), "key_dim": 4, "depth": (1,), "num_heads": (2,)},
        "head.linear",
    ),
    "efficientformer": ("EfficientFormer", {"depths": (1,), "embed_dims": (8,), "num_vit": 1}, "head"),
    "tiny_vit": (
        "TinyVit",
        {"embed_dims": (8, 8), "depths": (1, 1), "num_heads": (1, 2), "window_sizes": (2, 2)},
        "head.fc",
    ),
}


def timm_model(name):
    kind, arguments, _ = TIMM[name]
    module = getattr(getattr(timm.models, name), kind)(num_classes=3, **arguments)
    if name == "efficientformer":
        module.head_dist = module.head
    for value in module.parameters():  # their blocks start switched off
        nn.init.normal_(value, std=0.3)
    return module


@pytest.mark.parametrize("name", TIMM)
def test_timms_cached_attention_biases_are_each_tasks_own(tiny, name):
    own = {"model._target_": f"{__name__}.timm_model", "model.args.name": name, "model.head": TIMM[name][2]}
    workload = workload_of(tiny | own | {"data.size": 28, "precision": "float64", "compute.chunk": 2})
    model = workload.components.model
    start, images = model.initial_weights(3, 0), model.prepare(torch.randint(256, (2, 4, 28, 28, 3)))
    with torch.no_grad():  # with a graph, they compute the biases anew
        for _ in range(2):
            weights = {key: value + torch.randn(2, *value.shape).to(value) / 5 for key, value in start.items()}
            found = model.forward(weights, images)
    torch.testing.assert_close(found, model.forward({k: v.requires_grad_() for k, v in weights.items()}, images))


def test_a_head_that_is_tied_to_another_layer_is_refused(tiny):
    with pytest.raises(MetasplitError, match="'3' shares a weight with the layer '2'"):
        workload_of(tiny | {"model._target_": f"{__name__}.tied_to_the_head", "model.head": "3"})


def test_a_run_of_a_module_that_is_now_refused_is_still_scored(tiny, monkeypatch):
    settings = settings_of(tiny, "clamps its weight", method="train-train", steps=0)
    with pytest.raises(MetasplitError, match=r"'body.3'.*changes its weight"):
        metasplit.train(**settings)
    with monkeypatch.context() as first_release:
        first_release.setattr(trainer, "build_components", functools.partial(trainer.build_components, trained=True))
        run = metasplit.train(**settings)
    assert metasplit.evaluate(run)["test"]["loss"] == pytest.approx(run.results["test"]["loss"])
    assert run.adapt(torch.rand(2, 3, 16, 16), [0, 1])(torch.rand(1, 3, 16, 16)).shape == (1, 2)
