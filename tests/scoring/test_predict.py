"""`fit` and `run.adapt`."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import metasplit
from metasplit import MetasplitError
from metasplit.scoring.balancing import balanced_tasks
from tests.encoders import save_encoder
from tests.helpers import make_pictures, relative_error, write_classes

COUNTS = [1, 1, 10, 10, 10]
LABELS = torch.repeat_interleave(torch.tensor(COUNTS))
UNTRAINED = {"steps": 0, "eval.test": False, "eval.val_episodes": 1}
HEADS = {
    "ridge": {"inner.optimizer": "ridge", "model.feature_length": None, "lam": 0.1},
    "gradient steps": {"method": "maml", "inner.lr": 0.05, "eval.inner_steps": 3},
    "protonet": {"method": "protonet"},
}


def noisy_classes(seed, counts):
    """Five patterns under so much noise that one example tells little."""
    rng = np.random.default_rng(seed)
    patterns = rng.uniform(size=(5, 3, 4, 4)).repeat(4, 2).repeat(4, 3).repeat(counts, 0)
    noise = np.random.default_rng([seed, sum(counts)]).uniform(size=patterns.shape)
    return torch.tensor(0.3 * patterns + 0.7 * noise, dtype=torch.float32)


def pictures_of(predictions):
    return torch.tensor(np.stack([Image.open(one.path) for one in predictions])).permute(0, 3, 1, 2)


@pytest.mark.parametrize("head", HEADS)
def test_classes_with_one_example_get_their_share_of_balanced_queries(tiny, head):
    run = metasplit.train(**tiny | UNTRAINED | HEADS[head])
    given = [
        run.adapt(noisy_classes(seed, COUNTS), LABELS)(noisy_classes(seed, [20] * 5)).argmax(1) for seed in range(8)
    ]
    assert 0.3 < (torch.cat(given) < 2).double().mean() < 0.56  # their share is 0.4


def test_a_run_on_arrays_adapts_to_the_mean_of_its_balanced_tasks_in_plain_pytorch():
    def episodes(split, rng, way, count):
        return rng.normal(size=(way * count, 3, 2, 2)), np.arange(way).repeat(count)

    run = metasplit.train(episodes=episodes, model="mlp", **UNTRAINED | HEADS["protonet"])
    labels, arrays = torch.tensor([0] * 4 + [1] * 8), 5 * torch.randn(12, 3, 2, 2)
    tasks, classifier = balanced_tasks(labels), run.adapt(arrays, labels)
    expected = torch.stack([run.adapt(arrays[rows], labels[rows])(arrays[tasks[0]]) for rows in tasks]).mean((0, 1))
    assert relative_error(classifier(arrays[tasks[0]]).mean(0).diff(), expected.diff()) < 1e-2
    assert b"metasplit" not in pickle.dumps(classifier)
    assert run.adapt(arrays[[0, 4, 4]].numpy(), ["b", "a", "a"]).classes == ["a", "b"]
    for wrong, message in ((arrays[:, 0], "shape"), (arrays / (labels != 1).view(-1, 1, 1, 1), "Row 4")):
        with pytest.raises(MetasplitError, match=message):
            run.adapt(wrong, labels)
    with pytest.raises(MetasplitError, match="arrays"):
        metasplit.fit(".", run)


@pytest.mark.parametrize("kind", ["no run", "encoder", "timm", "conv4"])
def test_a_classifier_is_the_same_when_saved_exported_or_adapted_from_tensors(tiny, kind):
    classes = make_pictures(seed=5, signal=0.7, size=24)["train"]
    write_classes(Path("support"), {name: images[: 1 + index] for index, (name, images) in enumerate(classes.items())})
    write_classes(Path("query"), {name: images[-2:, :, 1:] for name, images in classes.items()})
    encoder = save_encoder(Path("encoder"), crop_pct=0.9)
    changes = {
        "encoder": {"encoder": encoder, "train_queries": 1},
        "timm": {"model": "timm", "model.args.model_name": encoder, "model.adapt": ["blocks.0.mlp"]},
        "conv4": {"recipe": "fast", "pretrain.epochs": 0, "data.channels": 1, "data.size": 32},
    }
    run = metasplit.train(**tiny | UNTRAINED | changes[kind]) if kind in changes else None
    classifier = metasplit.fit("support", run) if run else metasplit.fit("support", encoder=encoder)
    predictions = classifier.predict("query")
    assert sum(Path(path).parent.name == label for path, label, _ in predictions) >= 6 and classifier.accuracy > 0.5
    judged = [one.label != next(iter(classes)) for one in predictions]  # the first class has one example
    assert [one.familiar is not None for one in pickle.loads(pickle.dumps(predictions))] == judged and any(judged)

    with pytest.raises(MetasplitError, match="never written"):
        classifier.save("support/classifier.pt")
    classifier.save("classifier.pt")
    if kind == "encoder":
        examples = classifier.predict("support")
        module = run.adapt(pictures_of(examples) / 255, [Path(one.path).parent.name for one in examples])
        found = module(pictures_of(predictions) / 255).argmax(1)
        assert [module.classes[index] for index in found] == [one.label for one in predictions]
    for folder in ("support", "runs"):
        shutil.rmtree(folder, ignore_errors=True)
    loaded = metasplit.load_classifier("classifier.pt")
    assert loaded.predict("query") == predictions and str(loaded) == str(classifier)
    assert torch.load("classifier.pt", weights_only=True)["classes"] == list(classes)

    if kind in ("timm", "conv4"):  # the manual's example exports an encoder
        loaded.export("classifier.pt2")
        program = torch.export.load("classifier.pt2", extra_files=(extra := {"classes.json": ""})).module()
        probabilities, familiar = program(pictures_of(predictions))
        names = json.loads(extra["classes.json"])
        assert [names[index] for index in probabilities.argmax(1)] == [one.label for one in predictions]
        assert probabilities.amax(1).tolist() == pytest.approx([one.confidence for one in predictions], abs=0.03)
        assert familiar[judged].tolist() == [one.familiar for one in predictions if one.familiar is not None]
        assert program(torch.zeros(1, 3, 90, 20, dtype=torch.uint8))[0].shape == (1, 5)
