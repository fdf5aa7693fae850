import csv
import functools
import io
import json
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.optimize import brentq

from metasplit.benchmark.workload import Workload
from metasplit.config.components import build_components
from metasplit.config.composition import compose
from metasplit.data.open_episodes import open_episodes
from metasplit.data.preparation import open_store
from metasplit.data.settings import DataSettings
from metasplit.runs.migration import completed
from metasplit.schema import build

REPOSITORY = Path(__file__).parent.parent
SPLITS = ("train", "val", "test")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
ONE_QUERY = {"eval.batch_norm": "transductive", "eval.test_queries": 1}  # the paper's protocol, and nothing else
FREE = {"recipe": "short", "tuned": None} | ONE_QUERY  # with free features and Adam, as in plain references


def make_pictures(seed=0, classes=(5, 4, 4), size=16, signal=0.25):
    """{split: {wnid: (images, size, size, 3)}}. Each class is a pattern under noise, and they differ in size."""
    rng, pictures, number = np.random.default_rng(seed), {}, 0
    for split, count in zip(SPLITS, classes, strict=True):
        pictures[split] = {}
        for index in range(count):
            number += 1
            pattern = rng.uniform(0, 255, (size // 4, size // 4, 3)).repeat(4, 0).repeat(4, 1)
            noise = rng.uniform(0, 255, (8 + index % 3, size, size, 3))
            pictures[split][f"n{number:08}"] = (signal * pattern + (1 - signal) * noise).astype(np.uint8)
    return pictures


def save(path, pixels):
    """Losslessly, whatever the suffix says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_png(pixels.tobytes(), pixels.shape, pixels.dtype))


@functools.cache
def _png(content, shape, dtype):
    Image.fromarray(np.frombuffer(content, dtype).reshape(shape)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_classes(folder, classes):
    for name, images in classes.items():
        for index, pixels in enumerate(images):
            save(folder / name / f"{index:02}.png", pixels)


def write_split_folders(root, pictures, names=SPLITS):
    for name, classes in zip(names, pictures.values(), strict=True):
        write_classes(root / name, classes)
    return root


def write_image_lists(root, pictures):
    root.mkdir(exist_ok=True)
    for split, classes in pictures.items():
        rows = [
            (f"{name}{i + 1:08}.jpg", name, pixels)
            for name, images in classes.items()
            for i, pixels in enumerate(images)
        ]
        for file, _, pixels in rows:
            save(root / "images" / file, pixels)
        with (root / f"{split}.csv").open("w", newline="") as table:
            csv.writer(table, lineterminator="\n").writerows([("filename", "label"), *(row[:2] for row in rows)])
    return root


def all_pixels(pictures):
    return np.concatenate([images for classes in pictures.values() for images in classes.values()])


def store_of(root, name="folder", **data):
    usual = {"name": name, "root": root, "size": 16, "channels": 1 if name == "omniglot" else 3, "cache": "cache"}
    return open_store(build(DataSettings, usual | data))


def compute_of(chunk):
    """The CPU's kernels for one task, and for several the portable ones, whose channel groups a GPU uses."""
    return {"compute.chunk": chunk, "compute.kernels": "portable" if chunk > 1 else "auto"}


def workload_of(settings):
    composed = compose(settings)
    return Workload(build_components(composed), open_episodes(composed.data))


def arguments(settings):
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def weights_of(run, name="last.pt"):
    return torch.cat([w.flatten() for w in torch.load(Path(run) / name, weights_only=True)["weights"].values()])


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).glob("[!.]*.*")}


def results_in(out):
    return {path.parent.name: json.loads(path.read_text()) for path in sorted(Path(out).glob("*/results.json"))}


def possible_leaks(record):
    """Also of a record in the form of an earlier release."""
    return completed(record)["possible_leaks"]


def scores_in(out):
    return {name: (results["val"], results["test"]) for name, results in results_in(out).items()}


def confidences_like(first, logits):
    """At the one temperature that gives the first row this confidence."""
    logits = logits.detach().double()
    power = brentq(lambda power: float((10**power * logits[0]).softmax(0).max()) - first, -9, 9)
    return (10**power * logits).softmax(1).amax(1).tolist()


def relative_error(found, expected):
    found, expected = torch.as_tensor(found).detach().cpu(), torch.as_tensor(expected).detach().cpu()
    return float((found - expected).norm() / expected.norm())
