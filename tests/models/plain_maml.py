"""MAML's gradient from a module's own first derivatives and central differences, without metasplit."""

import torch
import torch.nn.functional as F

from metasplit import MetaLearner
from tests.helpers import relative_error

STEPS, RATE, TASKS, SUPPORT, EXAMPLES = 2, 0.1, 2, 4, 7


def learned(module):
    return [value for value in module.parameters() if value.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def numbers(*shape):
    return torch.randn(TASKS, EXAMPLES, *shape, dtype=torch.float64)


def labels():
    return torch.randint(3, (TASKS, EXAMPLES))


def tokens():
    return torch.randint(6, (TASKS, EXAMPLES, 4))


def sets(x, y):
    return x[:, :SUPPORT], y[:, :SUPPORT], x[:, SUPPORT:], y[:, SUPPORT:]


def maml(module, method="maml", **more):
    return MetaLearner(module, method, inner={"steps": STEPS, "lr": RATE}, **more)


def plain_maml(module, x, y, loss=F.cross_entropy, second_order=True):
    """The mean gradient and the last task's adapted weights. The module's weights are put back."""
    own = learned(module)
    start, gradients = flat(own), []

    def move_to(weights):
        for value, part in zip(own, weights.split([value.numel() for value in own]), strict=True):
            value.data.copy_(part.view_as(value))

    def gradient_at(weights, x, y):
        move_to(weights)
        value = loss(module(x), y)
        if not value.requires_grad:
            return torch.zeros_like(start)
        return flat(one.to_dense() for one in torch.autograd.grad(value, own, materialize_grads=True))

    for *support, x_val, y_val in zip(*sets(x, y), strict=True):
        path = [start]
        for _ in range(STEPS):
            path.append(path[-1] - RATE * gradient_at(path[-1], *support))
        gradient = gradient_at(path[-1], x_val, y_val)
        for weights in reversed(path[:-1] * second_order):
            step = 1e-6 / gradient.norm().clamp_min(1e-9)
            ahead, behind = (gradient_at(weights + sign * step * gradient, *support) for sign in (1, -1))
            gradient = gradient - RATE * (ahead - behind) / (2 * step)
        gradients.append(gradient)
    move_to(start)
    return torch.stack(gradients).mean(0), path[-1]


def snapshot(module):
    """What must be the same afterwards: each object that a layer holds, and the values."""
    tables = [table for layer in module.modules() for table in (vars(layer), layer._parameters, layer._buffers)]
    held = [(key, id(value)) for table in tables for key, value in table.items()]
    sizes = [len(value) for table in tables for _, value in table.items() if isinstance(value, dict | list)]
    values = [(one.requires_grad, one.dtype, one.tolist()) for one in (*module.parameters(), *module.buffers())]
    return held, sizes, values


def assert_maml(module, x, y, loss=None, reference=None, method="maml"):
    """`reference` has the same weights and function, where the module itself cannot give the right values."""
    reference = module if reference is None else reference
    gradient, adapted = plain_maml(reference, x, y, loss or F.cross_entropy, method == "maml")
    module.zero_grad()
    before, learner = snapshot(module), maml(module, method, loss=loss)
    try:
        learner.backward(*sets(x, y))
        copy = learner.adapt(x[-1, :SUPPORT], y[-1, :SUPPORT])
    finally:
        assert snapshot(module) == before
    assert (error := relative_error(flat(value.grad for value in learned(module)), gradient)) < 1e-6, error
    assert (error := relative_error(flat(learned(copy)), adapted)) < 1e-9, error
    return copy
