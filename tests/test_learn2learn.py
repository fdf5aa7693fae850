"""Against the real package. CI installs it, and there a missing one is a failure."""

import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import metasplit
from metasplit.benchmark.contenders import generic_weights
from metasplit.data.episodes import Shape
from metasplit.learn2learn import TasksetEpisodes, meta_dataset
from metasplit.models.plain_conv4 import plain_conv4
from tests.helpers import ENVIRONMENT, SPLITS, relative_error, workload_of

if os.environ.get("METASPLIT_REQUIRE_LEARN2LEARN"):
    import learn2learn as l2l
else:
    l2l = pytest.importorskip("learn2learn")


def taskset(dataset, sampled=None, replacement=False):
    sampled, transforms = sampled or dataset, l2l.data.transforms
    chain = [
        transforms.NWays(sampled, 3),
        transforms.KShots(sampled, 7, replacement),
        transforms.LoadData(sampled),
        transforms.RemapLabels(sampled),
    ]
    return l2l.data.Taskset(dataset, chain)


@pytest.fixture
def datasets(tiny):
    return [meta_dataset(split, **tiny) for split in SPLITS]


def test_a_store_is_a_meta_dataset(datasets, pictures):
    val = datasets[1]
    assert isinstance(val, l2l.data.MetaDataset) and sorted(val.labels) == [5, 6, 7, 8]
    image, label = val[val.labels_to_indices[6][2]]
    assert label == 6
    torch.testing.assert_close(image, torch.tensor(pictures["val"]["n00000007"][2]).permute(2, 0, 1) / 255)


def test_taskset_episodes_are_true_repeatable_and_leave_the_global_generator_alone(datasets, pictures):
    episodes, state = TasksetEpisodes(*map(taskset, datasets)), random.getstate()
    images, labels = episodes.draw("test", 0, [0, 1], Shape(3, 6))
    assert random.getstate() == state
    assert torch.equal(images[1], episodes.draw("test", 0, [1], Shape(3, 6)).inputs[0])
    class_of = {image.tobytes(): name for name, members in pictures["test"].items() for image in members}
    pairs = {(class_of[x.round().byte().numpy().tobytes()], int(y)) for x, y in zip(images[0], labels[0], strict=True)}
    assert len(pairs) == 3


def test_its_conv4_trains_on_its_tasksets(datasets, tiny):
    episodes = TasksetEpisodes(*map(taskset, datasets))
    model = {
        "_target_": "learn2learn.vision.models.CNN4",
        "head": "classifier",
        "args": {"output_size": 3, "hidden_size": 8, "embedding_size": 8},
    }
    run = metasplit.train(**tiny, method="train-val", model=model, episodes=episodes)
    assert run.results["data"] == "taskset" and run.results["diagnostics"]["gradient_norm"] > 0
    assert metasplit.evaluate(run, episodes=episodes)["test"] == run.results["test"]
    with pytest.raises(metasplit.MetasplitError, match="only 3 classes"):
        metasplit.train(**tiny | {"way": 4}, episodes=episodes)
    with pytest.raises(metasplit.MetasplitError, match="prior_images needs classes of images"):
        metasplit.train(**tiny | {"model.prior_images": 5}, episodes=episodes)


def test_leaking_tasksets_and_a_wrong_pixel_scale_are_refused(datasets, tiny):
    everything = l2l.data.UnionMetaDataset(datasets)
    filtered = [
        l2l.data.FilteredMetaDataset(everything, list(labels)) for labels in (range(5), range(5, 9), range(9, 13))
    ]
    assert TasksetEpisodes(*map(taskset, filtered)).capacity("val")[0] == (3, 7)
    with pytest.raises(metasplit.MetasplitError, match="is in both"):
        TasksetEpisodes(*(taskset(part, sampled=everything) for part in filtered))
    with pytest.raises(metasplit.MetasplitError, match="is in both train and test"):
        TasksetEpisodes(*map(taskset, [*datasets[:2], meta_dataset("train", **tiny)]))
    with pytest.raises(metasplit.MetasplitError, match="without replacement"):
        TasksetEpisodes(*(taskset(dataset, replacement=True) for dataset in datasets))
    with pytest.raises(metasplit.MetasplitError, match="white=255"):
        TasksetEpisodes(*map(taskset, datasets), white=255)


@pytest.mark.parametrize("method", ["maml", "fomaml"])
def test_mamls_meta_gradient_equals_learn2learns(tiny, method):
    plain = {"model.feature_length": None, "inner.lr": 0.1, "outer.learn_head": True}
    workload = workload_of(tiny | plain | {"method": method, "precision": "float64", "meta_batch": 1})
    w0, network = generic_weights(workload), plain_conv4(3, 16, 3, 16).double()
    network.load_state_dict(workload.step.unpack(w0).weights)
    (images,), (y,) = workload.step.tasks([0])
    x, learner = (
        images.permute(0, 3, 1, 2).double() / 255,
        l2l.algorithms.MAML(network, 0.1, method == "fomaml").clone(),
    )
    for _ in range(2):
        learner.adapt(F.cross_entropy(learner(x[:9]), y[:9]))
    F.cross_entropy(learner(x[9:]), y[9:]).backward()
    assert (
        relative_error(workload.step.gradient(w0, 0)[0], torch.cat([w.grad.flatten() for w in network.parameters()]))
        < 1e-9
    )


def test_the_python_api_imports_neither_learn2learn_nor_timm():
    check = "import sys, metasplit; metasplit.train(data='linear', steps=1, eval={'episodes': 2}); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", check], env=ENVIRONMENT, check=True, capture_output=True, text=True
    ).stdout
    assert "metasplit.api" in modules and not {"learn2learn", "timm"} & set(modules.split())
