"""usage: python scripts/measure_predict.py GROCERY/dataset

Measures `predict` without a run on the Grocery Store data set, for docs/predict.md. It encodes 1,620 pictures."""

import random
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from metasplit.config.settings import Settings
from metasplit.intervals import half_width
from metasplit.models.settings import EncoderSettings
from metasplit.runtime.hardware import resolve_device
from metasplit.scoring.classifier import Reader, fit_on_vectors
from metasplit.scoring.examples import in_batches

PICTURES, WAY, DRAWS, CHOSEN_ON = 10, 30, 20, 36


def grocery_vectors(root: Path) -> Tensor:
    """(classes, test and train, pictures, features)."""
    chosen = defaultdict(list)
    for split in ("test", "train"):
        classes, rng = defaultdict(list), random.Random(0)
        for line in (root / f"{split}.txt").read_text().splitlines():
            path = root / line.partition(",")[0]
            classes[path.parent.name].append(path)
        for name in sorted(classes):
            chosen[name] += sorted(rng.sample(sorted(classes[name]), PICTURES))
    reader = Reader(Settings(encoder=EncoderSettings("dinov2")), resolve_device("auto"))
    files = [str(path) for paths in chosen.values() for path in paths]
    vectors = torch.cat(list(map(reader.inputs, in_batches(reader.pixels, files, reader.batch, "encoding"))))
    return vectors.view(len(chosen), 2, PICTURES, -1)


def one_draw(vectors: Tensor, shot: int, is_pooled: bool, seed: int) -> dict[str, float]:
    rng = np.random.default_rng([2, seed])
    known, unknown = (vectors[part] for part in np.split(rng.permutation(len(vectors)), [WAY]))
    pool = torch.stack([own[rng.permutation(len(own))] for own in (known.flatten(1, 2) if is_pooled else known[:, 1])])
    examples, queries = pool[:, :shot], pool[:, shot:] if is_pooled else known[:, 0]
    labels, truth = (torch.arange(WAY).repeat_interleave(part.shape[1]) for part in (examples, queries))
    network, held_out, calibrated = fit_on_vectors(examples.flatten(0, 1), labels)
    assert held_out
    probabilities, familiar = calibrated(*network(queries.flatten(0, 1)))
    confidences, is_right = probabilities.amax(1), (probabilities.argmax(1) == truth).double()
    nearest = (torch.cdist(queries.flatten(0, 1), examples.mean(1)).argmin(1) == truth).double().mean()
    gaps = torch.zeros(10).double().index_add(0, (10 * confidences).long().clamp(max=9), is_right - confidences)
    others = (unknown if is_pooled else unknown[:, 0]).flatten(0, -2)
    figures = {
        "accuracy": is_right.mean(),
        "nearest mean": nearest,
        "gain": is_right.mean() - nearest,
        "cross-validated accuracy less accuracy": held_out.accuracy - is_right.mean(),
        "error of the cross-validated accuracy": (held_out.accuracy - is_right.mean()).abs(),
        "error of the mean confidence": (confidences - is_right).mean().abs(),
        "expected calibration error": gaps.abs().sum() / len(truth),
        "known marked unfamiliar": 1 - familiar.double().mean(),
        "unknown marked unfamiliar": 1 - calibrated(*network(others))[1].double().mean(),
    }
    return {name: 100 * float(value) for name, value in figures.items()}


def main(root: Path) -> None:
    vectors = grocery_vectors(root)
    vectors = vectors[np.random.default_rng(0).permutation(len(vectors))[CHOSEN_ON:]]
    cases = {"pooled": (5, True), "train, then test": (5, False), "pooled, two examples": (2, True)}
    rows = defaultdict(list)
    for case in cases.values():
        draws = [one_draw(vectors, *case, seed) for seed in range(DRAWS)]
        for name in draws[0]:
            values = [draw[name] for draw in draws]
            rows[name].append(f"{np.mean(values):.1f} ± {half_width(np.array(values)):.1f}")
    print(tabulate([[name, *cells] for name, cells in rows.items()], ["", *cases], "github"))


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 and Path(sys.argv[1]).is_dir() else sys.exit(__doc__)
