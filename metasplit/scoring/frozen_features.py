"""Sends each picture through a frozen model once, and keeps its features in the cache, as an encoder's are kept."""

import contextlib
import io
import itertools
import math
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from metasplit.config.checks import host_memory
from metasplit.config.components import Components
from metasplit.config.defining_source import own_code, source_digest
from metasplit.config.identity import short_hash, weights_fingerprint
from metasplit.data.encoding import encoded
from metasplit.data.episodes import Batch, EpisodeSource, Shape, round_robin_labels
from metasplit.data.rows import Row
from metasplit.data.store_episodes import StoreEpisodes
from metasplit.errors import MetasplitError
from metasplit.files import write_atomically
from metasplit.locks import locked
from metasplit.models.given_features import GivenFeatures
from metasplit.models.meta_model import MetaModel
from metasplit.paths import user_path
from metasplit.progress_bars import progress_bar
from metasplit.runtime.numerics import numerics

MEMORY_SHARE = 0.2  # that one split's features may take
ROUNDING = 1e-4


class FrozenFeatures:
    """Make it once the model has its fixed state."""

    def __init__(self, components: Components, episodes: EpisodeSource) -> None:
        self._components, self._episodes = components, episodes

    def serve(self, meta_model: MetaModel, split: str, in_advance: bool = True) -> tuple[MetaModel, EpisodeSource]:
        """A stand-in for the model, and the split's episodes as its features. Where none can be kept, both as they are.

        Without `in_advance`, a picture's features wait for the first episode that has it.
        """
        components, episodes, model = self._components, self._episodes, self._components.model
        unchanged = meta_model, episodes
        if not (isinstance(episodes, StoreEpisodes) and episodes.store.has_pictures):
            return unchanged
        if not (model.is_frozen and model.has_features) or model.uses_batch_statistics:
            return unchanged
        if components.hardware.precision != "float32" or (split == "train" and components.settings.data.augment):
            return unchanged
        shape, threads = (episodes.turns(split), len(episodes.rows_of(split))), torch.get_num_threads()
        with numerics(components.settings.compute, components.hardware.device):
            if 4 * math.prod(shape) * self._backbone.width > MEMORY_SHARE * host_memory() or not self._memory:
                return unchanged
            features = _FeatureEpisodes(episodes, split, self._backbone, self._memory)
            features.move_to(components.hardware.device)
            if in_advance:
                torch.set_num_threads(threads)  # there are no tasks yet to share the cores with
                features.fill(*np.indices(shape))
        return meta_model.with_model(GivenFeatures(model)), features

    @cached_property
    def _backbone(self) -> "_Backbone":
        return _Backbone(self._components)

    @cached_property
    def _memory(self) -> Path | None:
        """The file of this very model's features. None if they are random, or the cache is read-only.

        The key cannot see all that a user's code reads, so the features of fixed noise must also agree.
        """
        backbone = self._backbone
        if not _agree(probe := backbone.probe(), backbone.probe()):
            return None
        folder = user_path("data.cache", self._components.settings.data.cache) / "encoded"
        with contextlib.suppress(MetasplitError, OSError), locked(folder / f"{backbone.key}.lock"):
            for number in itertools.count():
                path = folder / f"{backbone.key}-{number}.npy"
                if not path.exists():
                    path.with_suffix(".sqlite").unlink(missing_ok=True)  # nothing vouches for it any more
                    np.save(content := io.BytesIO(), probe)
                    write_atomically(path, content.getvalue())
                with contextlib.suppress(ValueError, EOFError):
                    if _agree(probe, np.load(path)):
                        return path.with_suffix(".sqlite")
        return None


class _Backbone:
    """A frozen model as an `Encoder` of stored pictures."""

    batch = 64

    def __init__(self, components: Components) -> None:
        settings, self._model, self._device = components.settings, components.model, components.hardware.device
        self._shape = settings.data.size, settings.data.size, settings.data.channels
        self._weights = {name: one[None].to(self._device) for name, one in self._model.initial_weights(2, 0).items()}
        self.width = self._weights[self._model.head[0]].shape[-1]
        code = own_code(settings).get("model")
        described = repr(settings.model.args), settings.model.name, code and source_digest(code), self._shape
        self.key = short_hash([*described, weights_fingerprint(self._model.fixed_state())])

    def preprocess(self, picture: Image.Image) -> np.ndarray:
        return np.asarray(picture)[..., : self._shape[2]]

    @torch.no_grad()
    def __call__(self, batch: np.ndarray) -> np.ndarray:
        inputs = self._model.prepare(torch.tensor(batch, device=self._device)[None])
        return self._model.features(self._weights, inputs)[0].cpu().numpy()

    def probe(self) -> np.ndarray:
        return self(np.random.default_rng(0).integers(256, size=(2, *self._shape), dtype=np.uint8))


class _FeatureEpisodes(EpisodeSource):
    """One split's episodes, with each picture's features in its place."""

    def __init__(self, pictures: StoreEpisodes, split: str, backbone: _Backbone, memory: Path) -> None:
        super().__init__()
        self._pictures, self._split, self._backbone, self._memory = pictures, split, backbone, memory
        self.fingerprint, self._rows, self._lock = pictures.fingerprint, pictures.rows_of(split), threading.Lock()
        self._is_known = np.zeros((pictures.turns(split), len(self._rows)), bool)
        self._table = np.empty((*self._is_known.shape, backbone.width), np.float32)

    def fill(self, turns: np.ndarray, places: np.ndarray) -> None:
        """Makes sure of these pictures' features, by their quarter turns and their places in the split."""
        with self._lock:
            is_new = ~self._is_known[turns, places]
            if not (new := sorted(set(zip(turns[is_new].tolist(), places[is_new].tolist(), strict=True)))):
                return
            rows = [Row(f"{self._split} picture {one[1]}", "", None, partial(self._picture, *one)) for one in new]
            with contextlib.closing(encoded(rows, self._backbone, self._memory)) as items:
                bar = progress_bar(items, desc=f"encoding {self._split}", total=len(rows), leave=False, delay=2)
                for one, item in zip(new, bar, strict=True):
                    self._table[one], self._is_known[one] = item.values, True

    def first_episode(self, split: str, seed: int, shape: Shape) -> bytes:
        return self._pictures.first_episode(split, seed, shape)

    def capacity(self, split: str) -> tuple[Shape, str]:
        return self._pictures.capacity(split)

    def draw(self, split: str, seed: int, indices: Sequence[int], shape: Shape) -> Batch:
        rows, turns, _ = self._pictures.choose(split, seed, indices, shape)
        self.fill(turns, places := self._rows.searchsorted(rows))
        return Batch(self._send(self._table[turns, places]), round_robin_labels(len(indices), shape, self.device))

    def _picture(self, turn: int, place: int) -> Image.Image:
        pixels = np.rot90(self._pictures.store.examples[self._rows[place]], turn)
        return Image.fromarray(pixels.repeat(3 // pixels.shape[2], 2))


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and bool(np.linalg.norm(first - second) <= ROUNDING * np.linalg.norm(first))
