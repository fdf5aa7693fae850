"""The examples on other libraries' models run as they are written, on tiny models with random weights."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from metasplit import api
from metasplit.config.composition import compose
from metasplit.models.bridge import bridge
from metasplit.schema import merge
from tests.helpers import REPOSITORY, arguments, make_pictures, relative_error, results_in, write_classes

SHORT = {"steps": 1, "meta_batch": 1, "shot": 1, "way": 2, "data.size": 16, "inner.steps": 2, "train_queries": 1}
SHORT |= {"eval.episodes": 2, "eval.val_episodes": 1, "eval.inner_steps": 1, "eval.test": False}
TINY = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}


def example(page, word):
    blocks = re.findall(r"```\w+\n(.*?)```", (REPOSITORY / "docs" / page).read_text(encoding="utf-8"), re.S)
    (found,) = (block for block in blocks if word in block)
    return found


@pytest.fixture
def photos():
    write_classes(Path("photos"), make_pictures(classes=(10, 0, 0))["train"])


@pytest.fixture
def front_faults(monkeypatch):
    found, own = [], bridge.front_fault
    monkeypatch.setattr(bridge, "front_fault", lambda sample: found.append(own(sample)) or found[-1])
    return found


def test_the_last_block_of_a_timm_model(cli, photos, front_faults):
    command = example("models.md", "model=timm").replace("\\\n", "").replace("PHOTOS", "photos")
    command = command.replace("resnet18.a1_in1k", "test_resnet").replace("layer4.1", "layer4.0.bn2")
    cli(*shlex.split(command)[1:], *arguments(SHORT))
    assert len(results_in("runs")) == 1 and set(front_faults) == {None}


def test_the_last_block_of_a_hugging_face_vision_model(monkeypatch, photos, front_faults):
    transformers, names = pytest.importorskip("transformers"), {}
    config = transformers.Dinov2Config(**TINY, num_hidden_layers=2, image_size=16, patch_size=8)
    transformers.Dinov2Model(config).save_pretrained("saved")
    monkeypatch.setattr(api, "compose", lambda settings: compose(merge(settings, SHORT)))
    exec(example("models.md", "dinov2").replace("facebook/dinov2-small", "saved").replace("layer.11", "layer.1"), names)
    weights = torch.load(names["run"].path / "best.pt", weights_only=True)["weights"]
    assert all(name.startswith(("dinov2.encoder.layer.1.", "classifier.")) for name in weights)
    assert names["run"].results["possible_leaks"] and set(front_faults) == {None}


def test_lora_on_a_text_model(monkeypatch):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    code = example("own-loop.md", "LoraConfig").replace("sentence-transformers/all-MiniLM-L6-v2", "saved")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall("[a-z]+", code)))]
    config = transformers.BertConfig(**TINY, num_hidden_layers=2, vocab_size=len(words), initializer_range=0.5)
    transformers.BertModel(config).save_pretrained("saved")
    Path("saved/vocab.txt").write_text("\n".join(words))
    calls, forward = [], transformers.models.bert.modeling_bert.BertEmbeddings.forward
    monkeypatch.setattr(
        "transformers.models.bert.modeling_bert.BertEmbeddings.forward",
        lambda *arguments, **keywords: calls.append(1) or forward(*arguments, **keywords),
    )
    exec(code.replace("[5]", "[1]").replace('"steps": 5', '"steps": 2'), names := {})
    net, results = names["net"].double(), []
    for _ in range(2):
        for _ in range(1 + (not results)):  # the first call in float64 makes the checks
            net.zero_grad()
            calls.clear()
            names["learner"].backward(names["x"], names["y"], names["x_val"], names["y"])
        results.append((torch.cat([one.grad.flatten() for one in net.parameters() if one.requires_grad]), len(calls)))
        monkeypatch.setattr(bridge, "front_fault", lambda _: "the plain way")
    assert relative_error(results[0][0], results[1][0]) < 1e-12 and results[0][1] == 2 * 2 != results[1][1]
