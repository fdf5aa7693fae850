"""`model=timm`, on tiny models with random weights. Nothing here downloads."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image

import metasplit
from metasplit import MetasplitError
from metasplit.config.composition import compose
from metasplit.data.preparation import open_store
from metasplit.models.timm_models import create_timm_model
from metasplit.runs.card import command_of
from metasplit.runs.leaks import Leak, weights_from_outside
from metasplit.scoring.classifier import Reader
from tests.helpers import SPLITS, arguments, relative_error, save

MEAN, STD = (0.2, 0.3, 0.4), (0.5, 0.25, 0.125)


def saved_model(folder, size=32):
    """Returns its name."""
    shape = {"img_size": size, "depth": 2, "embed_dim": 8, "num_heads": 1}
    module = timm.create_model("test_vit", **shape)
    config = {"input_size": [3, size, size], "fixed_input_size": True, "mean": MEAN, "std": STD, "crop_pct": 0.8}
    config |= {"num_classes": 1000, "classifier": "head", "first_conv": "patch_embed.proj"}
    Path(folder).mkdir()
    described = {"architecture": "test_vit", "model_args": shape, "pretrained_cfg": config}
    Path(folder, "config.json").write_text(json.dumps(described))
    torch.save(module.state_dict(), Path(folder, "pytorch_model.bin"))
    return f"local-dir:{Path(folder).resolve()}"


@pytest.mark.parametrize(
    ("args", "more", "size"),
    [
        ({"model_name": "resnet18.a1_in1k"}, {}, 224),
        ({"model_name": "test_resnet", "pretrained": True}, {"data": "cifar-fs", "recipe": None}, 160),
        ({"model_name": "resnet18.a1_in1k"}, {"data.size": 84}, 84),
        ({"model_name": "vit_small_patch16_224.dino", "img_size": 96}, {}, 96),
        ({"model_name": "resnet18"}, {}, 84),
        ({"model_name": "resnet18.a1_in1k", "pretrained": False}, {"data": "cifar-fs"}, 32),
    ],
    ids=str,
)
def test_pretrained_weights_choose_the_size_unless_the_user_does(args, more, size):
    data = compose({"data": "folder", "model": "timm", "model.args": args} | more).data
    assert data.size == size and (data.crop is None) == (size in (32, 84))


@pytest.mark.parametrize("sides", [(50, 77), (91, 40), (20, 20)])
def test_the_store_and_predict_crop_a_picture_as_timm_does(sides):
    name, pixels = saved_model("vit"), np.random.default_rng(0).integers(256, size=(*sides, 3), dtype=np.uint8)
    for split in SPLITS:
        save(Path("root", split, split, "one.png"), pixels[::-1] if split == "val" else pixels + (split == "test"))
    settings = compose({"data": "folder", "data.root": "root", "model": "timm", "model.args.model_name": name})
    transform = timm.data.create_transform(32, crop_pct=0.8, interpolation="lanczos", normalize=False)
    expected, reader = transform(Image.fromarray(pixels)), Reader(settings, torch.device("cpu"))
    squashed, store = (open_store(replace(settings.data, crop=crop)) for crop in (None, settings.data.crop))
    for found in (store.examples[0], reader.pixels("root/train/train/one.png")):
        assert np.array_equal(found, expected.permute(1, 2, 0))
    assert (reader.module()(torch.tensor(pixels).permute(2, 0, 1)[None])[0] * 255 - expected).abs().max() < 1.01
    assert squashed.fingerprint != store.fingerprint
    with pytest.raises(MetasplitError, match="crop=null"):
        open_store(replace(settings.data, root=str(squashed.folder)))


def test_a_cards_command_keeps_a_size_that_is_the_data_sets_own():
    settings = compose(
        {"data": "folder", "data.size": 84, "model": "timm", "model.args.model_name": "resnet18.a1_in1k"}
    )
    assert "data.size=84" in shlex.split(command_of(settings))


@pytest.mark.parametrize(("typed", "size"), [({}, 32), ({"data.size": 16}, 16)])
def test_a_saved_model_gets_its_size_and_normalisation(tiny, cli, typed, size):
    name, usual = saved_model("vit"), {key: value for key, value in tiny.items() if key != "data.size"}
    model = {"model": "timm", "model.args.model_name": name, "model.adapt": [], "method": "baseline"}
    cli("train", *arguments(usual | model | typed | {"eval.test": False, "eval.val_episodes": 1}))
    run = metasplit.load_run(*Path("runs").glob("baseline*"))
    assert {Leak.IMAGENET, Leak.FILE} == set(run.results["possible_leaks"])
    images, read = torch.rand(2, 3, size, size), []
    adapted = run.adapt(images, [0, 1])
    next(layer for layer in adapted.modules() if hasattr(layer, "blocks")).head.register_forward_pre_hook(
        lambda _, inputs: read.append(inputs[0])
    )
    adapted(images)
    plain = timm.create_model(name, pretrained=True, img_size=size, num_classes=0).eval()
    assert (
        relative_error(read[0], plain((images - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]))
        < 1e-5
    )


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_without_a_network_the_error_names_the_model_and_the_shipped_run(monkeypatch, tmp_path, name):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MetasplitError, match=f"{name} are not cached.*run=shipped:mini-fast"):
        create_timm_model(name, pretrained=True, cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "needs model.args.model_name"),
        ({"model_name": "resnet17"}, "resnet17"),
        ({"model_name": "local-dir:no"}, "config.json"),
    ],
    ids=str,
)
def test_timm_needs_a_name_that_it_knows(tiny, args, message):
    with pytest.raises(MetasplitError, match=message):
        metasplit.train(**tiny | {"model": "timm", "model.args": args})


@pytest.mark.parametrize(
    ("model", "args", "kinds"),
    [
        ("timm", {"model_name": "resnet18.a1_in1k"}, ("imagenet",)),
        ("timm", {"model_name": "hf-hub:timm/resnet18.a1_in1k"}, ("imagenet",)),
        ("timm", {"model_name": "hf-hub:someone/letters"}, ("imagenet", "file")),
        ("timm", {"model_name": "resnet18.a1_in1k", "checkpoint_path": "letters.pt"}, ("imagenet", "file")),
        ("timm", {"model_name": "local-dir:letters", "pretrained": False}, ()),
        ("resnet18", {"weights": "DEFAULT"}, ("imagenet",)),
        ("resnet18", {}, ()),
    ],
    ids=str,
)
def test_weights_from_elsewhere_are_marked(model, args, kinds):
    assert weights_from_outside(compose({"model": model, "model.args": args, "data.size": 32}).model) == kinds
