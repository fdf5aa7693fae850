"""A factory may hand `train` a module that its owner goes on using, and the device may fail under `vmap`."""

import copy

import pytest
import torch
from torch import nn

import metasplit
from metasplit.models.bridge.calling import Caller
from tests.models.modules import BRIEF


def backbone():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(7), nn.Flatten())


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = backbone()
        self.run = lambda x: self.body(x)

    def forward(self, x):
        return self.run(x)


KEPT = {"plain": backbone(), "hidden": Hidden()}


def kept(name):
    return KEPT[name]


def test_train_leaves_a_kept_module_as_it_was(tiny):
    module = KEPT["plain"]
    before, layers = copy.deepcopy(module.state_dict()), list(module)
    metasplit.train(
        **tiny | BRIEF, model={"_target_": f"{__name__}.kept", "args": {"name": "plain"}}, precision="float64"
    )
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert list(module) == layers and module.training and all(one.requires_grad for one in module.parameters())


def test_a_kept_module_whose_copy_would_use_the_originals_weights_is_refused(tiny):
    with pytest.raises(metasplit.MetasplitError, match="lambda"):
        metasplit.train(**tiny, model={"_target_": f"{__name__}.kept", "args": {"name": "hidden"}})


@pytest.mark.parametrize(
    "message", ["CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "called a synchronizing CUDA operation"]
)
@pytest.mark.parametrize("is_checked", [False, True])
def test_an_error_of_the_device_does_not_turn_vmap_off(monkeypatch, message, is_checked):
    def fail(*_, **__):
        raise RuntimeError(message)

    learner, tasks = metasplit.MetaLearner(nn.Linear(2, 3), "reptile"), (torch.randn(2, 4, 2), torch.randint(3, (2, 4)))
    if is_checked:
        learner.backward(*tasks)
    monkeypatch.setattr(Caller, "together", fail)
    with pytest.raises(RuntimeError, match=message):
        learner.backward(*tasks)
