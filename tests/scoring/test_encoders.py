import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import metasplit
from metasplit import MetasplitError
from metasplit.config.composition import compose
from metasplit.data.images import ImageShape, conform
from metasplit.models import encoders
from metasplit.models.encoders import TimmEncoder
from metasplit.models.resizing import Resize, Resizing
from metasplit.models.settings import EncoderSettings
from metasplit.runs.leaks import Leak
from metasplit.scoring.frozen_features import FrozenFeatures
from tests.encoders import save_encoder
from tests.helpers import arguments, relative_error, weights_of

CPU = torch.device("cpu")
PICTURES = [
    Image.fromarray(np.random.default_rng(0).integers(60, 200, size=(*sides, 3), dtype=np.uint8))
    for sides in ((37, 61), (50, 23), (9, 9))
]
SEEN, POWER = [], [1]


@pytest.fixture
def encoded(tiny):
    kept = {key: value for key, value in tiny.items() if not key.startswith(("model", "inner"))}
    return kept | {"encoder": save_encoder(Path("encoder")), "data.cache": "cache", "train_queries": 2}


def as_bytes(picture):
    return torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None]


@pytest.mark.parametrize(
    ("size", "configuration"),
    [
        (None, {"crop_pct": 0.8, "mean": (0.1, 0.2, 0.3)}),
        (24, {"crop_mode": "squash", "interpolation": "bilinear", "crop_pct": 0.9}),
        (None, {"crop_mode": "border"}),
    ],
)
def test_vectors_are_those_of_timm_and_pytorch_resizes_as_it_does(size, configuration):
    import timm

    name = save_encoder(Path("encoder"), **configuration)
    encoder = TimmEncoder(EncoderSettings(name, size), CPU)
    model = timm.create_model(name, pretrained=True, img_size=size or 16).eval()
    inputs = timm.data.resolve_model_data_config(model) | {"input_size": (3, size or 16, size or 16)}
    expected = model(torch.stack(list(map(timm.data.create_transform(**inputs), PICTURES))))
    assert relative_error(encoder(np.stack(list(map(encoder.preprocess, PICTURES)))), expected) < 1e-5
    assert encoder.settings.fingerprint == TimmEncoder(EncoderSettings(name, 32), CPU).settings.fingerprint
    for picture in PICTURES:
        grey = conform(picture, ImageShape(12, 1)).pixels
        for resizing, pixels in ((encoder.resizing, encoder.preprocess(picture)), (Resizing(12, 1, 12), grey)):
            difference = (255 * Resize(resizing)(as_bytes(picture))[0].permute(1, 2, 0) - torch.tensor(pixels)).abs()
            assert difference.max() < 1.01 and difference.mean() < 0.4  # Pillow may round in either order


def test_a_run_encodes_once_and_keeps_to_its_encoders_weights(encoded, cli, monkeypatch):
    assert "24" in cli("prepare_data", *arguments({k: v for k, v in encoded.items() if k.startswith(("data", "enc"))}))
    with monkeypatch.context() as patch:
        patch.delattr(encoders, "create_timm_model")
        run = metasplit.train(**encoded)
        longer = metasplit.train(extend=run.path, steps=6)
        metasplit.train(**encoded, init_from=longer.path, method="train-val")
        assert metasplit.evaluate(run)["test"] == run.results["test"]
    assert run.results["possible_leaks"] == [Leak.ENCODER] and run.results["test"]["accuracy"] > 0.4
    cli("export", f"run={run.path}", "output=export")
    card = Path("export/README.md").read_text()
    assert run.results["identity"]["encoder.fingerprint"] in card and "‡" in card
    assert set(torch.load("export/weights.pt", weights_only=True)) == {"projection.weight", "head.weight", "head.bias"}
    command = shlex.split(re.search("metasplit (train .*)", card)[1].replace("DIR", encoded["data.root"]))
    assert "already done" in cli(*command, "data.cache=cache")

    shutil.copytree("encoder", "moved")
    save_encoder(Path("encoder"), seed=1)
    for use in (
        lambda: metasplit.evaluate(run),
        lambda: metasplit.train(extend=run.path, steps=8),
        lambda: metasplit.train(**encoded, init_from=run.path),
        lambda: run.adapt(torch.rand(2, 3, 16, 16), [0, 1]),
    ):
        with pytest.raises(MetasplitError, match="fingerprint"):
            use()
    assert metasplit.train(**encoded).path != run.path
    again = metasplit.evaluate("export", encoder="local-dir:moved", **{"data.root": encoded["data.root"]})
    assert again["test"] == run.results["test"] and again["possible_leaks"] == [Leak.ENCODER]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"data": "sine", "data.root": None}, "no pictures"),
        ({"data": "arrays"}, "no pictures"),
        ({"model": "conv4"}, "takes pictures"),
        ({"encoder": "local-dir:nowhere"}, "nowhere"),
        ({"encoder": "resnet10t_absent"}, "resnet10t_absent"),
        ({"encoder.size": 3}, "timm cannot make|encoder.size"),
    ],
)
def test_mistakes_are_named(encoded, mistake, message):
    with pytest.raises(MetasplitError, match=message):
        metasplit.train(**encoded | mistake)


def test_an_encoder_never_starts_from_random_weights():
    with pytest.raises(MetasplitError, match="No pretrained weights"):
        TimmEncoder(EncoderSettings("mobilenetv2_035"), CPU)
    name = save_encoder(Path("encoder"))
    weights = load_file("encoder/model.safetensors")
    save_file({key: value for key, value in weights.items() if "fc1" not in key}, "encoder/model.safetensors")
    config = json.loads(Path("encoder/config.json").read_text())
    for classes in (0, 5):  # timm is not strict where it changes the classifier
        Path("encoder/config.json").write_text(
            json.dumps(config | {"model_args": config["model_args"] | {"num_classes": classes}})
        )
        with pytest.raises(MetasplitError, match="encoder"):
            TimmEncoder(EncoderSettings(name), CPU)


def agree(first, second):
    is_close = first["loss"] == pytest.approx(second["loss"], rel=1e-4)
    return is_close and all(first[key] == second[key] for key in ("accuracy", "fingerprint"))


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Linear(768, 12), nn.Linear(12, 2)

    def forward(self, x):
        SEEN.append(len(x))
        return self.fc(self.body(x.flatten(1) ** POWER[0]).tanh())


@pytest.mark.parametrize(
    "changes",
    [{"outer.learn_head": True, "data.rotations": True}, {"method": "baseline"}],
    ids=["trained", "as it is"],
)
def test_a_frozen_model_sees_each_picture_once_and_scores_as_without_the_cache(tiny, changes, monkeypatch):
    model = {"_target_": f"{__name__}.Counted", "head": "fc", "adapt": []}
    settings = tiny | {"model": model, "data.cache": "cache"} | changes
    encoded = []
    call = metasplit.scoring.frozen_features._Backbone.__call__
    monkeypatch.setattr(
        "metasplit.scoring.frozen_features._Backbone.__call__",
        lambda self, batch: encoded.extend(one.tobytes() for one in batch if len(batch) != 2) or call(self, batch),
    )
    run = metasplit.train(**settings)
    assert len(encoded) == len(set(encoded)) > 100
    count = len(encoded)
    SEEN.clear()
    metasplit.train(**settings, out="again")
    assert metasplit.evaluate(run)["test"] == run.results["test"]
    assert len(encoded) == count and max(SEEN) < 9  # only the checks of the module, on a few random images

    monkeypatch.setattr(f"{__name__}.POWER", [2])
    changed = metasplit.evaluate(run)["test"]
    monkeypatch.setattr(FrozenFeatures, "serve", lambda self, meta_model, *_, **__: (meta_model, self._episodes))
    assert agree(metasplit.evaluate(run)["test"], changed) and not agree(changed, run.results["test"])
    monkeypatch.setattr(f"{__name__}.POWER", [1])
    plain = metasplit.train(**settings, out="plain")
    for split in ("val", "test"):
        assert agree(plain.results[split], run.results[split])
    assert torch.allclose(weights_of(plain), weights_of(run), atol=1e-5)


def test_only_the_default_augmentation_gives_way_to_a_frozen_model():
    settings = {"data": "folder", "model": "resnet12", "recipe": "paper"}
    cases = {}, {"model.adapt": []}, {"model.adapt": [], "data.augment": True}
    assert [compose(settings | case).data.augment for case in cases] == [True, False, True]
