"""What `MetaLearner` takes and gives: structures, precisions, gradients for more than the module, and folds."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from metasplit import MetaLearner, MetasplitError
from tests.helpers import relative_error
from tests.models.layers import Net, block, classifier, linear
from tests.models.plain_maml import assert_maml, flat, labels, learned, maml, numbers, plain_maml, sets, tokens

Pair = collections.namedtuple("Pair", ["scores", "hidden"])
EXACT = {"lam": 2, "inner": {"steps": 45, "lr": 0.3}, "cg": {"steps": 12, "damping": 0}}


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    scores: torch.Tensor
    hidden: torch.Tensor


FORMS = {
    "tuple": (lambda scores, hidden: (scores, (hidden, None), scores.argmax(1)), lambda o: (o[0], o[1][0])),
    "named tuple": (Pair, lambda o: (o.scores, o.hidden)),
    "mapping": (lambda scores, hidden: {"h": hidden, "s": scores, "note": "text"}, lambda o: (o["s"], o["h"])),
    "record": (Record, lambda o: (o.scores, o.hidden)),
}


def two_outputs(form):
    def forward(net, x):
        hidden = net.body(x).tanh()
        return form(net.head(hidden), hidden)

    return Net(forward, body=linear(), head=nn.Linear(4, 3)).double()


def gradient_of(module):
    return flat(value.grad for value in learned(module))


@pytest.mark.parametrize("name", FORMS)
def test_the_loss_receives_what_the_module_returns_and_the_default_finds_the_logits(name):
    form, parts = FORMS[name]

    def loss(outputs, targets):
        return F.cross_entropy(parts(outputs)[0], targets) + parts(outputs)[1].square().mean()

    module, x, y = two_outputs(form), numbers(4), labels()
    assert_maml(module, x, y, loss)
    plain = maml(nn.Sequential(module.body, nn.Tanh(), module.head)).backward(*sets(x, y))
    assert maml(module).backward(*sets(x, y)) == pytest.approx(plain)
    first_only = maml(module, loss=lambda outputs, targets: F.cross_entropy(parts(outputs)[0], targets))
    assert first_only.backward(*sets(x, y)) == pytest.approx(plain)


@pytest.mark.parametrize("method", ["train-val", "gauss-newton", "protonet", "r2d2", "anil", "ridge"])
def test_every_kind_of_method_takes_keyword_inputs_and_a_record(method):
    class Text(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def forward(self, mask, ids, flag=None):
            assert flag is False
            return {"logits": self.body(ids * mask), "ids": ids}

    body, x, y = classifier(nn.EmbeddingBag(6, 4)), tokens(), torch.arange(7).expand(2, -1) % 3
    more = {"gauss-newton": {"cg": {"curvature": method}}, "ridge": {"inner": {"optimizer": method}}}.get(method, {})
    module, name = Text(copy.deepcopy(body)), "train-val" if more else method
    MetaLearner(body, name, **more).backward(*sets(x * (x > 1), y))
    support, y, queries, y_val = sets(x, y)
    support, queries = ({"ids": part, "mask": part > 1, "flag": False} for part in (support, queries))
    learner = MetaLearner(module, name, **more)
    learner.backward(collections.UserDict(support), y, queries, y_val)
    assert relative_error(gradient_of(module), gradient_of(body)) < 1e-9
    adapted = learner.adapt({"ids": x[0, :4], "mask": x[0, :4] > 1, "flag": False}, y[0])
    assert not torch.equal(adapted.body[-1].weight, body[-1].weight)


@pytest.mark.parametrize("form", [tuple, lambda pair: dict(enumerate(pair))], ids=["tuple", "mapping"])
def test_inputs_that_forward_takes_whole_and_several_targets(form):
    body, x, y = classifier(linear()), numbers(4), labels()
    module = Net(lambda net, pair: net.body(pair[0] + pair[1]), body=body)
    learner = maml(module, loss=lambda outputs, targets: F.cross_entropy(outputs, targets[0] - targets[1]))
    learner.backward(*(form((2 * part, -part if part.is_floating_point() else part)) for part in sets(x, y)))
    assert relative_error(gradient_of(module), plain_maml(body, x, y)[0]) < 1e-6


def test_a_distribution_is_a_record_too():
    def forward(net, x):
        return torch.distributions.Normal(net.mean(x), net.scale(x).exp())

    module = Net(forward, mean=linear(), scale=linear()).double()
    assert_maml(module, numbers(4) / 3, numbers(4), lambda normal, y: -normal.log_prob(y).mean())


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))

    def forward(self, outputs, targets):
        return F.cross_entropy(self.scale * outputs, targets)


@pytest.mark.parametrize("method", ["meta-sgd", "anil", "train-train", "cross-val"])
def test_all_that_requires_a_gradient_gets_that_of_the_methods_objective(method):
    encoder, teacher, loss, x = linear().double(), nn.Linear(4, 3).double(), Tempered(), numbers(4)[:, :6]
    shift, factor = (torch.full((), 0.7, dtype=torch.float64, requires_grad=True) for _ in range(2))
    module = Net(lambda net, x: net.body(x + net.shift) * factor, body=classifier(), shift=shift)
    more = EXACT | {"cv": {"folds": 2}} if "-train" in method or "-val" in method else {}
    learner = MetaLearner(module, method, loss=loss, **more)
    sources = [encoder.weight, teacher.weight, loss.scale, shift, factor]

    def objective():
        inputs, targets = encoder(x), teacher(x).softmax(2)
        figures = learner.backward(*sets(inputs, targets))
        if method != "train-train":
            return figures["loss"]
        moved = [
            flat(learned(learner.adapt(*task))) - flat(learned(module)) for task in zip(inputs, targets, strict=True)
        ]
        return figures["loss"] + float(torch.stack(moved).square().sum(1).mean())  # λ/2 is 1

    objective()
    steps = [1e-6 * torch.randn_like(source) for source in sources]
    claimed, values = sum((source.grad * step).sum() for source, step in zip(sources, steps, strict=True)), []
    for sign in (1, -2):
        for source, step in zip(sources, steps, strict=True):
            source.data += sign * step
        values.append(objective())
    assert all(source.grad.any() for source in sources)
    assert float(claimed) == pytest.approx((values[0] - values[1]) / 2, rel=1e-4)


def test_a_closure_that_comes_to_hold_another_tensor_is_followed():
    held, tasks = [torch.ones((), dtype=torch.float64)], sets(numbers(4), labels())
    learner = maml(classifier(), loss=lambda outputs, targets: F.cross_entropy(held[0] * outputs, targets))
    learner.backward(*tasks)
    gradients = []
    for _ in range(2):
        held[0] = torch.ones((), dtype=torch.float64, requires_grad=True)
        learner.backward(*tasks)
        gradients.append(float(held[0].grad))
    assert gradients[0] == gradients[1] != 0
    held[0] = 2 * held[0]
    with pytest.raises(MetasplitError, match="The loss uses a tensor that was computed before"):
        learner.backward(*tasks)


def test_a_loss_that_reads_the_modules_weights_reads_the_tasks():
    module = classifier(linear())
    weight = module[0].weight

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + weight.pow(4).sum() + sum(p.square().sum() for p in learned(module))

    assert_maml(module, numbers(4), labels(), loss)


def test_a_loss_that_reads_what_the_module_stored_is_refused():
    def forward(net, x):
        net.penalty = (outputs := net.body(x)).square().mean()
        return outputs

    module = Net(forward, body=classifier(), penalty=0)
    learner = maml(module, loss=lambda outputs, targets: F.cross_entropy(outputs, targets) + module.penalty)
    with pytest.raises(MetasplitError, match="Return it with the module's outputs"):
        learner.backward(*sets(numbers(4), labels()))


def test_a_loss_without_a_second_derivative_is_named():
    learner = maml(classifier(), loss=F.multi_margin_loss)
    with pytest.raises(MetasplitError, match="The loss cannot be differentiated twice"):
        learner.backward(*sets(numbers(4), labels()))


def test_reptile_refuses_inputs_that_require_a_gradient():
    with pytest.raises(MetasplitError, match="Detach them"):
        MetaLearner(classifier(), "reptile").backward(numbers(4).requires_grad_(), labels())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["train-train", "meta-sgd"])
def test_a_module_in_16_bits_learns_and_adapts_as_in_32(dtype, method):
    module, x, y = classifier(block(), nn.BatchNorm1d(4)).to(dtype), numbers(4).to(dtype), labels()
    module[0][0].requires_grad_(False)
    module[1].float()
    results = []
    for own, inputs in ((copy.deepcopy(module).float(), x.float()), (module, x)):
        learner = MetaLearner(own, method, inner={"lr": 0.003})
        learner.backward(*sets(inputs, y))
        results.append((gradient_of(own), learner.adapt(inputs[0], y[0])(inputs[1])))
    assert relative_error(results[1][0], results[0][0]) < 0.01 and module[-1].weight.dtype == dtype
    torch.testing.assert_close(results[1][1], results[0][1])


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(context):
    module, x, y = classifier(linear(), nn.BatchNorm1d(4)).float(), numbers(4).float(), labels()

    def results():
        learner = maml(module, "meta-sgd")
        return learner.backward(*sets(x.clone(), y.clone())), learner.adapt(x[0].clone(), y[0].clone()).state_dict()

    with context():
        found = results()
    torch.testing.assert_close(found, results(), rtol=0, atol=0)


def test_meta_sgd_learns_the_rates_of_a_layer_that_is_unfrozen_later():
    module, tasks = classifier(linear()), sets(numbers(4), labels())
    module[0].requires_grad_(False)
    learner = maml(module, "meta-sgd")
    optimizer = torch.optim.SGD(learner.parameters(), 0.1)
    learner.backward(*tasks)
    optimizer.step()
    optimizer.zero_grad()
    module[0].requires_grad_(True)
    fresh = maml(other := copy.deepcopy(module), "meta-sgd")
    fresh.state["rate_offsets"].data[20:] = learner.state["rate_offsets"]
    assert learner.backward(*tasks) == fresh.backward(*tasks)
    assert torch.equal(gradient_of(module), gradient_of(other))
    optimizer.step()
    rates = flat(learner.state[f"rate_offsets/0/{name}"] for name in ("weight", "bias"))
    torch.testing.assert_close(rates, -0.1 * fresh.state["rate_offsets"].grad[:20])
    module[-1] = nn.Linear(4, 5).double()
    with pytest.raises(MetasplitError, match="new MetaLearner"):
        learner.backward(*tasks)


@pytest.mark.parametrize(
    "settings",
    [{"method": "cross-val", "cv": {"folds": folds}} for folds in (2, 4)] + [{"inner": {"batch": 3}}],
    ids=str,
)
@pytest.mark.parametrize(
    "as_targets", [lambda y: y, lambda y: 0.1 + 0.7 * F.one_hot(y).double()], ids=["labels", "soft"]
)
def test_examples_sorted_by_class_give_what_alternating_ones_do(settings, as_targets):
    y, x, module = torch.arange(12).expand(2, -1) % 3, torch.randn(2, 12, 4, dtype=torch.float64), classifier()
    learner, order = MetaLearner(module, **settings), y[0].argsort(stable=True)
    assert learner.backward(x[:, order], as_targets(y[:, order])) == learner.backward(x, as_targets(y))


def test_folds_share_out_classes_of_unequal_sizes():
    y, seen = torch.tensor([[0] * 8 + [1] * 3 + [2]]), []

    def loss(outputs, targets):
        seen.append(targets.bincount(minlength=3).tolist())
        return F.cross_entropy(outputs, targets)

    learner = MetaLearner(classifier(), "cross-val", cv={"folds": 4}, loss=loss)
    for _ in range(2):
        seen.clear()
        learner.backward(torch.randn(1, 12, 4, dtype=torch.float64), y)
    assert {tuple(counts) for counts in seen if sum(counts) == 3} == {(2, 1, 0), (2, 0, 1)}
