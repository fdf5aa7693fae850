"""A module gives `MetaLearner` the gradient of its plain autograd, or is refused by name, and stays as it was."""

import copy
import functools
import logging
import random
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from metasplit import MetaLearner, MetasplitError
from metasplit.models.bridge import bridge, plain_forms
from tests.helpers import relative_error
from tests.models import layers
from tests.models.layers import CACHES, CHECKPOINTS, EMBEDDINGS, LAYERS, REFUSED, Cached, Net, block, classifier, linear
from tests.models.modules import Apply
from tests.models.plain_maml import (
    RATE,
    STEPS,
    assert_maml,
    flat,
    labels,
    learned,
    maml,
    numbers,
    plain_maml,
    sets,
    snapshot,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore:There is a performance drop")


def gradient_of(module):
    return flat(value.grad for value in learned(module))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_plain_gradient(name):
    assert_maml(classifier(linear(), LAYERS[name]()), numbers(4), labels())


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_an_embedding_gives_the_plain_gradient(name):
    assert_maml(classifier(EMBEDDINGS[name]()), tokens(), labels())


def test_padding_that_the_checks_do_not_meet_gets_no_gradient():
    rows, x = nn.Embedding(6, 4), tokens().clamp_min(1)
    x[:, 3] = 0
    assert_maml(classifier(Net(lambda net, x: torch.embedding(net.rows.weight, x, 0).mean(1), rows=rows)), x, labels())


def random_module(draw):
    """Up to five layers from the pool. Some stand in two places, share a weight, or are frozen."""
    pool = LAYERS | {name: make for name, (make, _) in REFUSED.items()}
    names = draw.choices(list(pool), k=draw.randint(1, 3))
    chosen = [pool[name]() for name in names]
    chosen += draw.choices(chosen, k=draw.randint(0, 2))
    draw.shuffle(chosen)
    has_tokens = draw.random() < 0.3
    module = classifier(draw.choice(list(EMBEDDINGS.values()))() if has_tokens else linear(), *chosen)
    squares = [layer for layer in module.modules() if type(layer) is nn.Linear and layer.weight.shape == (4, 4)]
    squares = [layer for layer in squares if "weight" in layer._parameters]
    if squares and draw.random() < 0.4:
        squares[-1].weight = squares[0].weight
    for value in list(module.parameters())[:-1]:
        value.requires_grad_(draw.random() > 0.25)
    return module, tokens() if has_tokens else numbers(4), bool(REFUSED.keys() & names)


def test_random_modules_give_the_plain_gradient_and_few_are_refused():
    refused = 0
    for seed in range(16):
        torch.manual_seed(seed)
        module, x, is_faulty = random_module(random.Random(seed))
        try:
            assert_maml(module, x, labels())
        except MetasplitError as error:
            assert is_faulty and "The layer '" in str(error), seed
            refused += 1
    assert 0 < refused < 6


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_layer_and_changes_nothing(name):
    make, message = REFUSED[name]
    module, x, y = classifier(linear(), make()), numbers(4), labels()
    before, draws = snapshot(module), torch.get_rng_state()
    with pytest.raises(MetasplitError, match=f"The layer '1.*{message}"):
        maml(module).backward(*sets(x, y))
    assert snapshot(module) == before and torch.equal(draws, torch.get_rng_state())
    assert all(value.grad is None for value in module.parameters())


def test_a_first_order_method_needs_no_second_derivative():
    assert_maml(classifier(linear(), REFUSED["once differentiable"][0]()), numbers(4), labels(), method="fomaml")


def test_layers_under_two_names_keep_their_parameters():
    body, head = block(), nn.Linear(4, 3)
    module = Net(lambda net, x: net.whole(x), body=body, head=head, whole=nn.Sequential(body, head)).double()
    assert_maml(module, numbers(4), labels())
    adapted = MetaLearner(module, "anil", head="whole.1").adapt(numbers(4)[0], labels()[0])
    assert torch.equal(adapted.body[0].weight, body[0].weight) and not torch.equal(adapted.head.weight, head.weight)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_has_the_gradient_of_its_block(name):
    inside, own = block(), torch.utils.checkpoint.CheckpointFunction
    module = classifier(Net(CHECKPOINTS[name], block=inside))
    assert_maml(module, numbers(4), labels(), reference=nn.Sequential(inside, *module[1:]))
    assert torch.utils.checkpoint.CheckpointFunction is own


@pytest.mark.parametrize("how", CACHES)
@pytest.mark.parametrize("is_filled", [False, True])
def test_a_cache_never_stands_in_for_a_tasks_weights(how, is_filled):
    module, x, y = classifier(Cached(how)).eval(), numbers(4), labels()
    reference = copy.deepcopy(module)
    reference[0].how = "never"
    if is_filled:
        with torch.set_grad_enabled(how != "without grad"):
            module(x[0])
    adapted = assert_maml(module, x, y, reference=reference)
    reference.load_state_dict(adapted.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(adapted(x[0]), reference(x[0]))


class Guarded(nn.Module):
    """Knows that its cache is filled by something else than the cache's value."""

    def __init__(self, how):
        super().__init__()
        self.weight, self.how, self.helper = nn.Parameter(torch.randn(4, 4) / 2), how, types.SimpleNamespace(kept=None)
        self.is_doubled, self.is_filled, self.is_stale, self.width = False, False, True, 0

    def forward(self, x):
        is_due = {
            "never": True,
            "hasattr": not hasattr(self, "kept"),
            "flag": not self.is_filled,
            "opposite flag": self.is_stale,
            "length": self.width < x.shape[1],
            "helper": self.helper.kept is None,
        }[self.how]
        holder = self.helper if self.how == "helper" else self
        if is_due:
            holder.kept, self.is_filled, self.is_stale, self.width = self.weight.sin(), True, False, x.shape[1]
        return x @ holder.kept * (1 + self.is_doubled)


@pytest.mark.parametrize("how", ["hasattr", "flag", "opposite flag", "length", "helper"])
def test_a_cache_behind_a_guard_is_computed_anew(how):
    module, x, y = classifier(Guarded(how)).eval(), numbers(4), labels()
    reference = copy.deepcopy(module)
    reference[0].how = "never"
    with torch.no_grad():
        module(x[0])
    assert_maml(module, x, y, reference=reference)


@pytest.mark.parametrize("example", [3, 5])
def test_a_parameter_of_the_loss_that_few_examples_reach_gets_its_gradient(example):
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.margin = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

        def forward(self, outputs, targets):
            is_rare = targets == 2
            extra = (self.margin * outputs[is_rare]).square().sum() if always or is_rare.any() else 0
            return F.cross_entropy(outputs, targets) + extra

    module, x, y, losses = classifier(linear()), numbers(4), labels() % 2, (Loss(), Loss())
    y[0, example] = 2
    for always, loss in enumerate(losses):  # noqa: B007
        maml(module, loss=loss).backward(*sets(x, y))
    torch.testing.assert_close(losses[0].margin.grad, losses[1].margin.grad)


def test_a_number_among_the_outputs_is_refused_only_if_the_loss_reads_it():
    module = Net(lambda net, x: (net.body(x), float(x.abs().mean())), body=classifier(linear()))
    x, y = numbers(4), labels()
    assert_maml(module, x, y, lambda outputs, targets: F.cross_entropy(outputs[0], targets))
    with pytest.raises(MetasplitError, match="Return it as a tensor"):
        maml(module, loss=lambda one, targets: one[1] * F.cross_entropy(one[0], targets)).backward(*sets(x, y))


def test_a_module_that_differentiates_in_its_inputs_gives_the_plain_gradient():
    def with_slope(net, x):
        outputs = net.body(x.requires_grad_())
        return outputs + torch.autograd.grad(outputs.sum(), x, create_graph=True)[0][:, :3]

    assert_maml(Net(with_slope, body=classifier(linear())), numbers(4), labels())


def test_dropout_that_is_turned_on_later_keeps_its_masks():
    module, x, y, gradients = classifier(linear(), nn.Dropout(0.0)), numbers(4), labels(), []
    early = maml(module, "train-train")
    early.backward(x, y)
    next(layer for layer in module.modules() if isinstance(layer, nn.Dropout)).p = 0.5
    for learner in (early, maml(module, "train-train")):
        module.zero_grad()
        torch.manual_seed(0)
        learner.backward(x, y)
        gradients.append(gradient_of(module))
    torch.testing.assert_close(*gradients)


def test_a_module_that_casts_to_16_bits_itself_adapts():
    body, head = nn.Linear(4, 4).bfloat16().requires_grad_(False), nn.Linear(4, 3)
    module = Net(lambda net, x: net.head(net.body(x.bfloat16()).float()), body=body, head=head)
    x = numbers(4)[0].float()
    adapted = copy.deepcopy(maml(module).adapt(x, labels()[0]))
    torch.testing.assert_close(adapted(x), adapted.head(F.linear(x, body.weight.float(), body.bias.float())))


def test_a_cache_that_is_filled_between_calls_is_noticed():
    module, tasks = classifier(Cached("without grad")).eval(), sets(numbers(4), labels())
    learner = maml(module)
    figures = learner.backward(*tasks)
    with torch.no_grad():
        module(tasks[0][0])
    assert learner.backward(*tasks) == figures


@pytest.mark.parametrize("graph", [True, False])
def test_a_cache_outside_the_module_is_refused(graph):
    kept = {}

    def forward(net, x):
        return x @ (kept.setdefault(0, net.w.sin()) if graph or not torch.is_grad_enabled() else net.w.sin())

    module = classifier(Net(forward, w=nn.Parameter(torch.randn(4, 4))))
    with pytest.raises(MetasplitError, match=r"The layer '0'.*cache outside"):
        maml(module).backward(*sets(numbers(4), labels()))


@pytest.mark.parametrize(
    ("name", "message"), [("weight norm", r"'1.*differentiated twice"), ("hardsigmoid", r"'1'.*differentiated twice")]
)
def test_without_a_plain_form_the_check_refuses(monkeypatch, name, message):
    monkeypatch.setattr("metasplit.models.bridge.calling.FORMS", {})
    with pytest.raises(MetasplitError, match=message):
        maml(classifier(linear(), LAYERS[name]())).backward(*sets(numbers(4), labels()))


def test_where_vmap_differs_the_tasks_run_one_by_one(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "metasplit")
    assert_maml(classifier(EMBEDDINGS["padding"]()), tokens(), labels())
    assert "one by one" not in caplog.text
    monkeypatch.setattr("metasplit.models.bridge.calling.FORMS", {})
    assert_maml(classifier(EMBEDDINGS["padding"]()), tokens(), labels())
    assert "'0.0' (Embedding) cannot go through torch.vmap" in caplog.text


def test_a_wrong_plain_form_is_refused(monkeypatch):
    monkeypatch.setitem(plain_forms.FORMS, F.gelu, lambda x, **_: F.gelu(x) + 0.02 * (x - x.detach()))
    with pytest.raises(MetasplitError, match=r"'0' .* another gradient"):
        maml(classifier(linear(), nn.GELU())).backward(*sets(numbers(4), labels()))


def test_max_norm_is_refused_where_it_is_learned_and_leaves_a_frozen_table_alone():
    module, x, y = classifier(nn.EmbeddingBag(6, 4, max_norm=1)), tokens(), labels()
    with pytest.raises(MetasplitError, match=r"'0'.*max_norm"):
        maml(module).backward(*sets(x, y))
    module[0].requires_grad_(False)
    assert_maml(module, x, y, reference=copy.deepcopy(module))


def unrolled(module, x, y):
    """As people write MAML, with autograd's own second derivatives."""
    losses = []
    for x, y, x_val, y_val in zip(*sets(x, y), strict=True):  # noqa: B020
        weights = dict(module.named_parameters())

        def loss(weights, x, y):
            buffers = {name: value.clone() for name, value in module.named_buffers()}
            return F.cross_entropy(functional_call(module, weights | buffers, x), y)

        for _ in range(STEPS):
            own = list(weights.values())
            slopes = torch.autograd.grad(loss(weights, x, y), own, create_graph=True, materialize_grads=True)
            weights = {name: value - RATE * slope for (name, value), slope in zip(weights.items(), slopes, strict=True)}
        losses.append(loss(weights, x_val, y_val))
    return flat(torch.autograd.grad(torch.stack(losses).mean(), learned(module), materialize_grads=True))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, pull: -pull)


ON_PURPOSE = {
    "detach": lambda: Apply(lambda x: x / x.norm(dim=1, keepdim=True).detach()),
    "straight through": lambda: Apply(lambda x: x + (x.round() - x).detach()),
    "reversal": lambda: Apply(Reversed.apply),
    "under no_grad": lambda: Net(lambda net, x: x + torch.no_grad()(net.layer)(x), layer=linear()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
    "spectral norm by a hook": lambda: nn.utils.spectral_norm(linear()),
}


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_a_gradient_that_is_stopped_on_purpose_is_autograds(name):
    module, x, y = classifier(linear(), ON_PURPOSE[name]()), numbers(4), labels()
    before = snapshot(module)
    maml(module).backward(*sets(x, y))
    assert snapshot(module) == before
    assert relative_error(gradient_of(module), unrolled(module, x, y)) < 1e-9


def test_a_stopped_gradient_does_not_excuse_another_layer():
    module = classifier(linear(), ON_PURPOSE["detach"](), REFUSED["outside the graph"][0]())
    with pytest.raises(MetasplitError, match=r"'2'.*differentiated twice"):
        maml(module).backward(*sets(numbers(4), labels()))


def test_a_layer_behind_a_lambda_learns_but_cannot_be_copied():
    module, x, y = Net(None, body=classifier(linear()), lock=threading.Lock()), numbers(4), labels()
    weight = module.body[0].weight
    module.function = lambda _, x: module.body(x @ weight)
    learner = maml(module)
    learner.backward(*sets(x, y))
    assert relative_error(gradient_of(module), plain_maml(module, x, y)[0]) < 1e-6
    del module.lock
    with pytest.raises(MetasplitError, match="behind a lambda"):
        learner.adapt(x[0], y[0])


@pytest.mark.parametrize("wrap", [torch.jit.script, functools.partial(torch.compile, backend="aot_eager")])
def test_scripted_and_compiled_layers_give_the_plain_gradient(wrap):
    plain = classifier(block())
    module = nn.Sequential(wrap(copy.deepcopy(plain[0])), *copy.deepcopy(plain[1:]))
    x, y = numbers(4), labels()
    maml(module).backward(*sets(x, y))
    assert relative_error(gradient_of(module), plain_maml(plain, x, y)[0]) < 1e-6


def test_the_checks_run_once_for_each_state_of_the_module(monkeypatch):
    checked, own = [], bridge.prepared
    monkeypatch.setattr(bridge, "prepared", lambda *arguments: checked.append(1) or own(*arguments))
    module, x, y = classifier(linear(), nn.BatchNorm1d(4)), numbers(4), labels()
    learner = maml(module)
    for training, frozen in [(True, False), (False, False), (False, True)] * 2:
        module.train(training).zero_grad()
        module[0].requires_grad_(not frozen)
        learner.backward(*sets(x, y))
        assert relative_error(gradient_of(module), plain_maml(module, x, y)[0]) < 1e-6
    assert len(checked) == 3 * 2  # the module and the loss
    module[2] = REFUSED["outside the graph"][0]()
    with pytest.raises(MetasplitError, match="'2'"):
        learner.backward(*sets(x, y))


def test_the_checks_draw_none_of_the_users_random_numbers(caplog):
    caplog.set_level(logging.INFO, "metasplit")
    learner, tasks, figures = maml(classifier(linear(), nn.Dropout())), sets(numbers(4), labels()), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        figures.append(learner.backward(*tasks))
    assert figures[0] == figures[1] != figures[2] and "one by one" not in caplog.text


def test_with_dropout_an_inner_loop_still_reaches_its_minimum():
    learner = MetaLearner(classifier(linear(), nn.Dropout()), lam=2, inner={"steps": 40, "lr": 0.3})
    x, y = numbers(4), labels()
    first, second = learner.backward(x, y), learner.backward(x, y)
    assert first["stationarity"] < 1e-3 and first["loss"] != second["loss"]


def test_an_ordinary_network_in_float32_is_neither_refused_nor_slowed(caplog):
    caplog.set_level(logging.INFO, "metasplit")
    blocks = [[nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)] for n in (1, 8, 8)]
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    module = nn.Sequential(*sum(blocks, []), nn.Flatten(2), attention, nn.Flatten(), nn.Linear(32, 3))  # noqa: RUF017
    x = (numbers(1, 16, 16) > 1).float()  # mostly blank, so that values tie
    assert maml(module).backward(*sets(x, labels()))["distance_from_first_order"] > 0
    assert "one by one" not in caplog.text


def test_a_layer_that_works_in_place_does_not_change_the_examples():
    module = classifier(Apply(lambda x: x.mul_(2)), linear())
    assert_maml(module, numbers(4), labels(), reference=nn.Sequential(Apply(lambda x: 2 * x), *module[1:]))


def test_a_module_that_pairs_its_examples_up_is_checked_on_a_whole_set():
    module = classifier(linear(), Apply(lambda x: x + x.view(-1, 2, 4).flip(1).flatten(0, 1).sin()))
    assert_maml(module, torch.randn(2, 8, 4, dtype=torch.float64), torch.randint(3, (2, 8)))


def test_a_learner_that_has_worked_can_be_copied():
    learner, tasks = maml(classifier(linear()), "meta-sgd"), sets(numbers(4), labels())
    figures = learner.backward(*tasks)
    other = copy.deepcopy(learner)
    assert other.backward(*tasks) == figures


def test_a_module_may_differentiate_in_its_inputs():
    assert_maml(classifier(Net(layers.slope_in_the_inputs, block=block())), numbers(4), labels())


def test_a_scripted_embedding_keeps_its_padding_where_the_first_examples_have_none():
    plain, x, y = classifier(nn.Embedding(6, 4, padding_idx=0), nn.Flatten(), nn.Linear(16, 4)), tokens(), labels()
    x = x.clamp_min(1).index_fill(1, torch.tensor([3]), 0)
    assert_maml(torch.jit.script(copy.deepcopy(plain)), x, y, reference=plain)


def test_an_embedding_that_is_tied_to_the_head_has_autograds_gradient():
    rows, head, x, y = nn.Embedding(6, 4, padding_idx=0), nn.Linear(4, 6, bias=False), tokens(), labels()
    head.weight = rows.weight
    module = nn.Sequential(rows, Apply(lambda x: x.mean(1).tanh()), head).double()
    maml(module).backward(*sets(x, y))
    assert relative_error(gradient_of(module), unrolled(module, x, y)) < 1e-9
    with pytest.raises(MetasplitError, match="solves for the head '2'"):
        MetaLearner(module, "r2d2").backward(*sets(x, y))


@pytest.mark.parametrize("tracks", [True, False])
def test_a_batch_norm_that_runs_twice_is_inductive_in_the_adapted_copy(tracks):
    norm, x = nn.BatchNorm1d(4, track_running_stats=tracks), numbers(4)[0]
    module = classifier(linear(), norm, nn.Tanh(), linear(), norm)
    adapted = copy.deepcopy(maml(module).adapt(x, labels()[0]))
    torch.testing.assert_close(adapted.eval()(x[:1]), adapted.train()(x)[:1])
    module.load_state_dict(adapted.state_dict())


def test_a_module_that_was_made_in_inference_mode_adapts():
    plain, x, y = classifier(linear()), numbers(4)[0], labels()[0]
    with torch.inference_mode():
        adapted = maml(copy.deepcopy(plain)).adapt(x, y)
    assert torch.equal(flat(learned(adapted)), flat(learned(maml(plain).adapt(x, y))))
