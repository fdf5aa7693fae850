"""`encoder=`: a frozen timm model, which turns pictures into vectors."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from metasplit.errors import MetasplitError
from metasplit.files import write_json
from metasplit.models.bridge.naming import first_line
from metasplit.models.resizing import Resizing
from metasplit.models.settings import EncoderSettings
from metasplit.models.timm_models import create_timm_model
from metasplit.paths import user_path

LOCAL = "local-dir:"
PIXELS_AT_ONCE = {"cpu": 8 * 224**2, "cuda": 128 * 224**2}


@dataclass(frozen=True)
class Description:
    """What is known of an encoder once it has been loaded."""

    architecture: str
    inputs: dict[str, Any]
    """timm's data configuration: the size, the crop and the normalisation."""
    has_fixed_size: bool
    fingerprint: str
    """Of the weights and of that configuration. It is the same at every `encoder.size`, and on every machine."""


class TimmEncoder:
    """With a `cache`, which keeps its description, the model is loaded only when a picture must be encoded."""

    def __init__(self, settings: EncoderSettings, device: torch.device, cache: Path | None = None) -> None:
        """If the settings have a fingerprint, other weights are refused."""
        assert settings.name
        self.name, self.device = _absolute(settings.name), device
        self._note = cache and cache / "encoders" / f"{hashlib.sha256(ascii(self.name).encode()).hexdigest()[:16]}.json"
        self._as_published: Any = None
        self._description = self._noted() or self._load()
        found = self._description.fingerprint
        if settings.fingerprint not in (None, found):
            raise MetasplitError(
                f"The encoder {self.name} now has other weights or another configuration: its fingerprint is {found}, "
                f"and {settings.fingerprint} is needed. Restore it, give a copy of the earlier one as "
                "encoder.name=local-dir:DIR, or start afresh."
            )
        self.channels, rows, columns = self._description.inputs["input_size"]
        if self.channels not in (1, 3) or (rows != columns and not settings.size):
            raise MetasplitError(
                f"The encoder {self.name} takes {self.channels} channels of {rows}×{columns} pixels. Choose one for "
                "grey or colour pictures, and set encoder.size if its own are not square."
            )
        self.size: int = settings.size or rows
        self.settings = EncoderSettings(self.name, self.size, found)
        self.key = f"{self._description.architecture} at {self.size} pixels, {found}"
        self.batch = min(max(1, PIXELS_AT_ONCE[device.type] // self.size**2), 256)

    def preprocess(self, picture: Image.Image) -> np.ndarray:
        """Resized and cropped, as bytes of (rows, columns, channels)."""
        return self._transform(picture.convert("RGB" if self.channels == 3 else "L")).permute(1, 2, 0).numpy()

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            vectors = self.module(torch.tensor(batch, device=self.device).permute(0, 3, 1, 2) / 255)
        if not vectors.isfinite().all():
            raise MetasplitError(f"The encoder {self.name} gives values that are not finite. Check its weights.")
        return vectors.cpu().numpy()

    @functools.cached_property
    def module(self) -> nn.Module:
        """From preprocessed pictures, as (N, C, H, W) from 0 to 1, to their vectors."""
        inputs, model = self._description.inputs, self._as_published
        is_resized = self._description.has_fixed_size and inputs["input_size"][1:] != [self.size] * 2
        if model is None or is_resized:
            model = self._create(**{"img_size": self.size} if is_resized else {})
        self._as_published = None
        if self._note and (self._noted() or self._load()) != self._description:  # loading fetches a hub's newest
            raise MetasplitError(f"The weights of the encoder {self.name} have just changed. Run the command again.")
        model.reset_classifier(0)
        module = nn.Sequential(_normalisation(inputs["mean"], inputs["std"]), model, nn.Flatten())
        module.to(self.device, torch.float32).eval().requires_grad_(False)
        try:
            module(torch.zeros(1, self.channels, self.size, self.size, device=self.device))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise MetasplitError(
                f"The encoder {self.name} fails on pictures of {self.size} pixels: {first_line(error)} Set another "
                "encoder.size."
            ) from error
        return module

    @property
    def resizing(self) -> Resizing:
        """What `preprocess` does."""
        inputs = self._description.inputs
        scaled, fill = math.floor(self.size / inputs["crop_pct"]), tuple(round(255 * one) for one in inputs["mean"])
        return Resizing(self.size, self.channels, scaled, inputs["crop_mode"], inputs["interpolation"], fill)

    @functools.cached_property
    def _transform(self) -> Callable[[Image.Image], torch.Tensor]:
        from timm.data import create_transform  # slow to import

        inputs: dict[str, Any] = self._description.inputs | {"input_size": (self.channels, self.size, self.size)}
        return create_transform(**inputs, use_prefetcher=True)  # which leaves the bytes as they are

    def _create(self, **arguments: Any) -> Any:
        """With its own classifier, since without that timm lets missing weights pass, and leaves them random."""
        with torch.random.fork_rng(devices=[]):
            model: Any = create_timm_model(self.name, pretrained=True, **arguments)
        if model.pretrained_cfg.get("classifier") and model.num_classes != model.pretrained_cfg["num_classes"]:
            raise MetasplitError(
                f"The configuration of the encoder {self.name} has two values of num_classes, so some of its weights "
                "could be left random. Give both the value that the weights have."
            )
        return model

    def _load(self) -> Description:
        """At its own size. At another, its position embedding is interpolated, which machines round differently."""
        from timm.data import resolve_model_data_config

        model = self._as_published = self._create()
        config, inputs = model.pretrained_cfg, json.loads(json.dumps(resolve_model_data_config(model)))
        folder = _folder_of(self.name, config)
        published = json.loads((folder / "config.json").read_bytes()) if folder and self.name.startswith(LOCAL) else {}
        described = config["architecture"], inputs, published.get("model_args") or {}
        digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
        for name, value in sorted(model.state_dict().items()):
            digest.update(name.encode() + value.float().numpy().tobytes())
        fingerprint = f"sha256-{digest.hexdigest()[:16]}"
        description = Description(config["architecture"], inputs, bool(config.get("fixed_input_size")), fingerprint)
        if self._note and folder:
            with contextlib.suppress(MetasplitError, OSError):  # a read-only cache still serves, only more slowly
                write_json(self._note, {"folder": str(folder), "state": _state_of(folder)} | asdict(description))
        return description

    def _noted(self) -> Description | None:
        """The description from the last loading, if none of the encoder's files has changed since."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            note = json.loads(self._note.read_bytes()) if self._note else {}
            if note.pop("state") == _state_of(Path(note.pop("folder"))):
                return Description(**note)
        return None


def _normalisation(mean: list[float], std: list[float]) -> nn.Module:
    """torchvision's reads a value back, which `torch.export` cannot trace."""
    layer = nn.BatchNorm2d(len(mean), affine=False)
    layer.running_mean, layer.running_var = torch.tensor(mean), torch.tensor(std).square() - layer.eps
    return layer


def _absolute(name: str) -> str:
    """So that a run finds its encoder from any folder."""
    if not name.startswith(LOCAL):
        return name
    folder = user_path("encoder.name", name.removeprefix(LOCAL)).resolve()
    if not (folder / "config.json").is_file():
        raise MetasplitError(
            f"The encoder {name} has no config.json there. Give a folder with a timm model's configuration and "
            "weights, as encoder.name=local-dir:DIR."
        )
    return f"{LOCAL}{folder}"


def _folder_of(name: str, config: dict[str, Any]) -> Path | None:
    """Where timm has read the weights, if that is known."""
    from huggingface_hub.constants import HF_HUB_CACHE

    if name.startswith(LOCAL):
        return Path(name.removeprefix(LOCAL))
    repository = config.get("hf_hub_id", "").partition("@")[0]
    folder = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return folder if repository and folder.is_dir() else None


def _state_of(folder: Path) -> str:
    """Changes with any of its files, and with timm."""
    files = {
        path.as_posix(): path.stat() for path in sorted([*folder.glob("*"), *folder.glob("*/*")]) if path.is_file()
    }
    state = [(path, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for path, one in files.items()]
    return hashlib.sha256(ascii((state, importlib.metadata.version("timm"))).encode()).hexdigest()
