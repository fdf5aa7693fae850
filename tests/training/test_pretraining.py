import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metasplit
from metasplit.data.augmentation import crop, draw_crops
from metasplit.errors import MetasplitError
from metasplit.models.plain_conv4 import plain_conv4
from metasplit.training import optimizer
from metasplit.training.optimizer import MUON_RATE, OuterState
from metasplit.training.pretraining import PretrainingStep
from tests.helpers import FREE, relative_error, weights_of, workload_of

PRETRAIN = {"pretrain.epochs": 2, "pretrain.batch": 12, "pretrain.group": 6}
TUNED = {"pretrain.cosine_scale": 8, "pretrain.optimizer": "muon", "pretrain.augment": "crop"}
IMAGES = 44  # of the tiny training split


def step_of(settings):
    workload = workload_of(settings)
    return workload.pretraining_step(), workload


@pytest.mark.parametrize("kernels", ["native", "portable"])
@pytest.mark.parametrize("scale", [None, 8])
def test_it_follows_a_plain_loop_with_adamw(tiny, kernels, scale):
    changes = {"precision": "float64", "compute.kernels": kernels, "pretrain.cosine_scale": scale}
    step, _ = step_of(tiny | PRETRAIN | changes)
    state, network = step.initial_state(), plain_conv4(5, 16, 3, 16).double()
    network.load_state_dict(step.layout.unflatten(state.w0))
    groups = [[p for p in network.parameters() if (p.ndim > 1) == decays] for decays in (True, False)]
    adamw = torch.optim.AdamW([{"params": groups[0], "weight_decay": 0.05}, {"params": groups[1], "weight_decay": 0}])
    for number in range(3):
        state, _ = step(state, number)
        adamw.zero_grad()
        for images, labels in zip(*step.groups([2 * number, 2 * number + 1]), strict=True):
            features = network[:-1](images.permute(0, 3, 1, 2).double() / 255)
            logits = network.head(features)
            if scale:
                logits = scale * F.cosine_similarity((features - features.mean(0))[:, None], network.head.weight, dim=2)
            (F.cross_entropy(logits, labels) / 2).backward()
        for group in adamw.param_groups:
            group["lr"] = step.rate(number)
        adamw.step()
    assert relative_error(state.w0, step.layout.flatten(network.state_dict())) < 1e-7


def test_muon_steps_along_the_gradients_singular_vectors_and_leaves_the_rest_to_adam(tiny):
    step, _ = step_of(tiny | PRETRAIN | TUNED | {"precision": "float64"})
    state, gradient = OuterState.start(torch.zeros(step.layout.size).double()), torch.randn(step.layout.size).double()
    moved = step.layout.unflatten(step._optimizer(state, gradient, 1.0)[0].w0)
    for name, part in step.layout.unflatten(gradient).items():
        if name in ("conv2.weight", "conv3.weight", "conv4.weight"):
            u, _, v = torch.linalg.svd(part.flatten(1), full_matrices=False)
            along = u.T @ moved[name].flatten(1) @ v.T / -MUON_RATE
            assert relative_error(along, along.diag().diag()) < 1e-9
            assert 0.6 < along.diag().min() <= along.diag().max() < 1.25
        else:
            assert relative_error(moved[name], -part.sign()) < 1e-4


def test_muon_moves_alike_whether_its_matrices_are_stacked_or_shared_among_cores(tiny):
    def moved(chunk, workers):
        chosen = {"model": "resnet12", "model.args.widths": [2, 3, 4, 5], "precision": "float64"}
        step, _ = step_of(tiny | PRETRAIN | TUNED | chosen | {"compute": {"chunk": chunk, "workers": workers}})
        generator = torch.Generator().manual_seed(0)
        start, gradient = torch.randn(2, step.layout.size, generator=generator, dtype=torch.float64)
        return step._optimizer(OuterState.start(start), gradient, 1.0)[0].w0 - start

    alone = moved(1, 1)
    assert torch.equal(moved(1, 3), alone)
    assert relative_error(moved(2, 1), alone) < 1e-9


def test_muon_works_on_its_matrices_at_the_same_time(tiny, monkeypatch):
    all_three, plain = threading.Barrier(3, timeout=60), optimizer._orthogonalised

    def once_all_have_begun(matrices):
        all_three.wait()
        return plain(matrices)

    monkeypatch.setattr(optimizer, "_orthogonalised", once_all_have_begun)
    step, _ = step_of(tiny | PRETRAIN | TUNED | {"compute": {"chunk": 1, "workers": 3}})
    state, _ = step._optimizer(OuterState.start(torch.zeros(step.layout.size)), torch.ones(step.layout.size), 1.0)
    assert state.updates == 1 and not all_three.broken


@pytest.mark.parametrize("rotations", [False, True])
def test_an_epoch_shows_each_training_image_once_with_its_class(tiny, pictures, rotations):
    episodes = workload_of(tiny | {"data.rotations": rotations}).episodes
    known = {image.tobytes(): label for label, images in enumerate(pictures["train"].values()) for image in images}
    images, labels = (part.flatten(0, 1) for part in episodes.draw_examples(3, range(11), 8, None))
    seen = [image.rot90(-int(label // 5)).numpy().tobytes() for image, label in zip(images, labels, strict=True)]
    assert sorted(seen[:IMAGES]) == sorted(seen[IMAGES:]) == sorted(known)
    assert seen[:IMAGES] != seen[IMAGES:]
    assert [known[image] for image in seen] == (labels % 5).tolist()
    assert (labels.max() >= 5) == rotations


def test_a_crop_is_what_its_numbers_say():
    images = torch.randint(128, (1, 3, 8, 8, 3), dtype=torch.uint8)
    crops = torch.tensor([[[-1, 1, 0, 0, 1, 1, 2], [1, 1, 0.25, 0, 1, 1, 1], [1, 1, 0, 0, 0, 1, 1]]])
    mirrored, moved, grey = crop(images, crops)[0]
    assert torch.equal(mirrored, 2 * images[0, 0].flip(1))
    assert torch.equal(moved[:, :-1], images[0, 1, :, 1:])
    assert torch.equal(grey, images[0, 2].float().mean(2, keepdim=True).round().byte().expand(-1, -1, 3))
    assert (draw_crops(np.random.default_rng(0), 50, 8, mirrors=False)[:, 0] > 0).all()


def test_it_resumes_exactly_on_any_number_of_cores_and_draws_its_curve(tiny, monkeypatch):
    settings, usual = tiny | PRETRAIN | TUNED, PretrainingStep.__call__
    whole = metasplit.train(**settings, out="whole")

    def interrupted(self, state, step, _):
        if step == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return usual(self, state, step)

    monkeypatch.setattr(PretrainingStep, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        metasplit.train(**settings)
    (folder,) = Path("runs/pretraining").iterdir()
    assert torch.load(folder / "last.pt", weights_only=True)["step"] == 4
    assert torch.equal(weights_of(metasplit.train(**settings | {"compute.workers": 2})), weights_of(whole))
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("pretrain/loss")] == [1, 8]


def test_the_arms_share_one_pretraining_and_may_keep_its_weights(tiny):
    settings = tiny | PRETRAIN
    alone = metasplit.train(**settings | {"steps": 0})
    arm = metasplit.train(
        **settings | {"method": "train-val", "lam": 2, "model": {"feature_length": 3, "feature_blur": True}, "shot": 2}
    )
    (folder,) = Path("runs/pretraining").iterdir()
    stored, scored = (torch.load(Path(run) / "last.pt", weights_only=True)["weights"] for run in (folder, alone))
    assert all(torch.equal(scored[name], stored[name]) for name in stored if not name.startswith("head"))
    assert not scored["head.weight"].any()
    assert [entry["step"] for entry in arm.results["val_history"]] == [0, 4]
    for change in ({"seed": 1}, {"pretrain.lr": 0.1}, {"model.filters": 4}, {"data.rotations": True}):
        metasplit.train(**settings | {"steps": 0} | change)
    assert len(list(Path("runs/pretraining").iterdir())) == 5


@pytest.mark.parametrize("scale", [None, 8])
def test_it_learns_with_a_users_model(tiny, scale):
    own = {"model._target_": "tests.own_code.Net", "model.head": "fc", "pretrain.cosine_scale": scale}
    step, _ = step_of(tiny | PRETRAIN | own | {"pretrain.epochs": 10, "pretrain.augment": None})
    state, losses = step.initial_state(), []
    for number in range(step.steps):
        state, figures = step(state, number)
        losses.append(float(figures["loss"]))
    assert np.mean(losses[-4:]) < 0.8 * np.mean(losses[:4])


# A task has 18 images, and an inner loop has two steps.
@pytest.mark.parametrize(
    ("change", "images"),
    [
        ({"inner.batch": None}, 8 * 2 * 18),
        ({"inner.batch": 6}, 8 * 2 * 6),
        ({"method": "train-val", "cg.steps": 0, "compute.kernels": "portable"}, 8 * 3 * 9),
        ({"method": "train-val", "cg.steps": 2}, 8 * (3 + 1 + 2) * 9),
        ({"method": "train-val", "inner.optimizer": "ridge"}, 8 * 18),
        (PRETRAIN | {"steps": 0}, 96),
        (PRETRAIN | {"steps": 0, "pretrain.most_images": 50}, 48),
    ],
    ids=str,
)
def test_images_seen_counts_every_backward_pass(tiny, change, images):
    assert metasplit.train(**tiny | FREE | change).results["images_seen"] == images


def test_weight_decay_is_decoupled(tiny):
    settings = tiny | FREE | {"precision": "float64", "outer.lr": 0.01}
    plain, decayed = (workload_of(settings | {"outer.weight_decay": decay}).step for decay in (0, 3))
    state = plain.initial_state()
    assert relative_error(plain(state, 0)[0].w0 - decayed(state, 0)[0].w0, 0.03 * state.w0) < 1e-9


def test_data_without_classes_is_refused():
    with pytest.raises(MetasplitError, match=r"Set pretrain\.epochs=0"):
        metasplit.train(data="linear", pretrain={"epochs": 1})
