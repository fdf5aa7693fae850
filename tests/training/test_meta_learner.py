import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from metasplit import MetaLearner, MetasplitError
from tests.helpers import relative_error

TASKS, N, DIM, LAM = 12, 6, 3, 2.0


def half_squared(outputs, targets):
    return (outputs[:, 0] - targets).square().mean() / 2


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.parametrize("method", ["train-train", "train-train-implicit", "train-val"])
def test_a_linear_module_has_each_methods_gradient_in_closed_form(method):
    x, truth = torch.randn(TASKS, N, DIM, dtype=torch.float64), torch.randn(TASKS, DIM, 1, dtype=torch.float64)
    y = (x @ truth)[..., 0]
    whole, first, second = (part.mT @ part / part.shape[1] for part in (x, x[:, :3], x[:, 3:]))
    shrink, shrink_first = ((s + LAM * torch.eye(DIM)).inverse() for s in (whole, first))
    a = {
        "train-train": LAM * shrink @ whole,
        "train-train-implicit": LAM**2 * shrink @ shrink @ whole,
        "train-val": LAM**2 * shrink_first @ second @ shrink_first,
    }[method]
    module = nn.Linear(DIM, 1, bias=False).double()
    exact = {"inner": {"steps": 50, "lr": 0.2}, "cg": {"steps": DIM + 1, "damping": 0}}
    learner = MetaLearner(module, method, lam=LAM, loss=half_squared, **exact)
    learner.backward(x[:, :3], y[:, :3], x[:, 3:], y[:, 3:])
    assert relative_error(module.weight.grad[0], (a @ (module.weight.mT - truth)).mean(0)[:, 0]) < 1e-7
    ridge = shrink[0] @ (x[0].T @ y[0] / N + LAM * module.weight[0])
    assert relative_error(learner.adapt(x[0], y[0]).weight[0], ridge) < 1e-7
    assert not list(Path().iterdir())


class Reader(nn.Module):
    """Takes tokens, and has a recurrent layer, which `vmap` cannot run."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.fc = nn.Embedding(9, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, tokens):
        return self.fc(self.lstm(self.embed(tokens))[0][:, -1])


def normalised():
    module = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
    module[0].bias.requires_grad_(False)
    return module


@pytest.mark.parametrize("make", [normalised, Reader])
def test_maml_adds_the_gradient_of_a_plain_unrolled_loop_and_changes_nothing_else(make):
    module, y = make().double(), torch.randint(3, (2, 8))
    x = torch.randint(9, (2, 8, 5)) if make is Reader else torch.randn(2, 8, 5, dtype=torch.float64)
    plain, before, losses = copy.deepcopy(module), copy.deepcopy(module.state_dict()), []
    for inputs, targets in zip(x, y, strict=True):
        weights = {name: value for name, value in plain.named_parameters() if value.requires_grad}
        for _ in range(2):
            loss = F.cross_entropy(functional_call(plain, weights, inputs[:5]), targets[:5])
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: value - 0.3 * slope for (name, value), slope in zip(weights.items(), slopes, strict=True)}
        losses.append(F.cross_entropy(functional_call(plain, weights, inputs[5:]), targets[5:]))
    sum(losses).backward()  # twice the mean

    learner = MetaLearner(module, "maml", inner={"steps": 2, "lr": 0.3})
    for _ in range(2):
        figures = learner.backward(x[:, :5], y[:, :5], x[:, 5:], y[:, 5:])
    found, expected = (flat(p.grad for p in m.parameters() if p.grad is not None) for m in (module, plain))
    assert relative_error(found, expected) < 1e-10
    assert figures["loss"] == pytest.approx(sum(losses).item() / 2)
    adapted = learner.adapt(x[1, :5], y[1, :5])
    assert relative_error(flat(map(adapted.get_parameter, weights)), flat(weights.values())) < 1e-10
    assert type(adapted) is type(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.body = nn.Linear(4, 3), nn.Linear(5, 4)

    def forward(self, x):
        return self.fc(self.body(x).tanh())


def test_the_head_is_the_last_linear_layer_to_run():
    module = HeadFirst()
    adapted = MetaLearner(module, "anil").adapt(torch.randn(6, 5), torch.arange(6) % 3)
    moved = [name for name, value in module.named_parameters() if not torch.equal(value, adapted.get_parameter(name))]
    assert moved == ["fc.weight", "fc.bias"]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_the_adapted_copy_is_the_same_function_of_its_examples_after_eval():
    module, x = normalised(), torch.randn(4, 5)
    nn.utils.weight_norm(module[3])  # which keeps a tensor that `deepcopy` refuses
    adapted = MetaLearner(module, "maml").adapt(x, torch.arange(4) % 3)
    inductive = adapted.eval()(x)
    torch.testing.assert_close(inductive, adapted.train()(x))


def test_probabilities_serve_as_targets_of_the_default_loss():
    x, y, learner = torch.randn(2, 8, 5), torch.randint(3, (2, 8)), MetaLearner(nn.Linear(5, 3))
    assert learner.backward(x, F.one_hot(y, 3).float())["loss"] == pytest.approx(learner.backward(x, y)["loss"])


def test_a_method_without_a_split_joins_the_sets():
    x, y, module = torch.randn(2, 8, 5), torch.randint(3, (2, 8)), nn.Linear(5, 3)
    learner = MetaLearner(module, "train-train")
    assert learner.backward(x, y) == learner.backward(x[:, :3], y[:, :3], x[:, 3:], y[:, 3:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: MetaLearner(m, "train-val").backward(x, y), "Give x_val and y_val"),
        (lambda m, x, y: MetaLearner(m).backward(x[0], y[0]), r"lead with \(tasks, examples\)"),
        (lambda m, x, y: MetaLearner(m).backward(x.numpy(), y), "must be tensors"),
        (lambda m, x, y: MetaLearner(m).backward(x * torch.nan, y), "not finite"),
        (lambda m, x, y: MetaLearner(m, loss=lambda o, t: o[:, 0]).backward(x, y), "mean loss"),
        (lambda m, x, y: MetaLearner(m, loss=nn.MSELoss), r"MSELoss\(\)"),
        (lambda m, x, y: MetaLearner(nn.Sequential(m, nn.Linear(3, 1))).backward(x, x[..., :1]), "not probabilities"),
        (lambda m, x, y: MetaLearner(m).adapt(x[0], x[0, :, :3]), "not probabilities"),
        (lambda m, x, y: MetaLearner(m, "r2d2", loss=half_squared).backward(x, y / 2, x, y / 2), "whole number from"),
        (lambda m, x, y: MetaLearner(m, inner={"optimizer": "ridge"}).backward(x, y + 1), "from 0 to 2"),
        (lambda m, x, y: MetaLearner(m, "protonet").backward(x, y % 2, x, y), "each of the head's 3"),
        (lambda m, x, y: MetaLearner(nn.Sequential(m, nn.RNN(3, 3))).backward(x, y), "which of .* the logits"),
        (lambda m, x, y: MetaLearner(m, "imaml"), "Choose from"),
        (lambda m, x, y: MetaLearner(m, inner={"step": 3}), r"inner\.steps"),
        (lambda m, x, y: MetaLearner(m.requires_grad_(False)), "no parameter to learn"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_gradient(call, message):
    module = nn.Linear(5, 3)
    with pytest.raises(MetasplitError, match=message):
        call(module, torch.randn(2, 8, 5), torch.randint(3, (2, 8)))
    assert module.weight.grad is None
