"""ResNet-12, backbones without a head, and frozen ones."""

import pytest
import torch
from torch import nn

import metasplit
from metasplit.config.components import algorithm_of
from metasplit.config.composition import compose
from metasplit.config.identity import identity_of
from metasplit.errors import MetasplitError
from metasplit.models.resnet12 import resnet12
from tests.helpers import FREE, relative_error, workload_of
from tests.models.modules import BRIEF

NARROW = {"model": "resnet12", "model.args.widths": [2, 3, 4, 5]}
BACKBONE = {"model._target_": f"{__name__}.Backbone"}
FROZEN = {"model.adapt": [], "model.batch_norm": "frozen"}


class Backbone(nn.Module):
    seen = 0

    def __init__(self, returns="maps"):
        super().__init__()
        self.conv, self.norm, self.fc, self.returns = (
            nn.Conv2d(3, 4, 4, 4),
            nn.BatchNorm2d(4),
            nn.Linear(64, 7),
            returns,
        )

    def forward(self, x):
        Backbone.seen += len(x)
        maps = self.norm(self.conv(x)).tanh()
        return {"maps": maps, "linear": self.fc(maps.flatten(1)), "pair": (maps, maps)}[self.returns]


def test_resnet12_has_the_published_size():
    with torch.device("meta"):
        backbone = resnet12()[:-1]
        assert backbone(torch.empty(2, 3, 84, 84)).shape == (2, 640)
    assert sum(weight.numel() for weight in backbone.parameters()) == 12_424_320


def test_every_layer_of_resnet12_gets_a_gradient(tiny):
    settings = {"method": "train-val", "meta_batch": 1, "cg.steps": 1}
    step = workload_of(tiny | NARROW | settings).step
    gradient = step.unpack(step.gradient(step.initial_state().w0, 0)[0]).weights
    assert all(value.isfinite().all() and value.any() for name, value in gradient.items() if "block" in name)


def test_the_keys_of_a_built_in_module_name_its_run(tiny):
    changes = {}, {"model.args.widths": [2, 2, 2, 2]}, {"model.adapt": ["block4"]}, {"model.filters": 8}
    settings = [compose(tiny | NARROW | change) for change in changes]
    names = [identity_of(one, algorithm_of(one), "data", None).folder_name() for one in settings]
    assert len(set(names)) == 3 and names[0] == names[-1]


def test_a_backbone_gets_a_head_and_keeps_the_names_of_its_layers(tiny):
    run = metasplit.train(**tiny | BRIEF | BACKBONE | {"model.adapt": ["norm"], "model.shared": ["conv.weight"]})
    weights = torch.load(run.path / "best.pt", weights_only=True)["weights"]
    trained = ["backbone.conv.weight", "backbone.norm.weight", "backbone.norm.bias", "head.weight", "head.bias"]
    assert (list(weights), weights["head.weight"].shape) == (trained, (3, 64))
    assert run.results["test_transductive"]


def test_a_forgotten_head_is_pointed_out_and_other_outputs_are_refused(tiny, caplog):
    workload_of(tiny | BACKBONE)
    assert "model.head" not in caplog.text
    workload_of(tiny | BACKBONE | {"model.args.returns": "linear"})
    assert "model.head=fc" in caplog.text
    with pytest.raises(MetasplitError, match="one tensor"):
        workload_of(tiny | BACKBONE | {"model.args.returns": "pair"})


@pytest.mark.parametrize(
    ("method", "change"),
    [("train-train", {}), ("maml", {}), ("train-val", {"model.feature_length": 2, "eval.batch_norm": "inductive"})],
    ids=str,
)
def test_a_frozen_backbone_sees_each_image_once_and_gives_the_same(tiny, monkeypatch, method, change):
    settings = {"method": method, "inner.steps": 5, "inner.batch": None, "outer.learn_head": True, "meta_batch": 1}
    workload = workload_of(tiny | FREE | BACKBONE | FROZEN | settings | change | {"precision": "float64"})
    w0 = torch.randn_like(workload.step.initial_state().w0) / 10

    def results():
        monkeypatch.setattr(Backbone, "seen", 0)
        return workload.step.gradient(w0, 0, diagnose=True)[0], workload.test.score(w0, [0])["loss"], Backbone.seen

    gradient, loss, seen = results()
    assert seen == 18 + 18
    workload.components.model.is_frozen, workload.components.model.uses_batch_statistics = False, True
    plain_gradient, plain_loss, plain_seen = results()
    assert relative_error(gradient, plain_gradient) < 1e-10 and loss == pytest.approx(plain_loss) and plain_seen > seen
