"""The mathematics of `fit`, on vectors."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from metasplit.scoring.balancing import LARGEST_TASK, balanced_reference, balanced_tasks
from metasplit.scoring.calibration import calibrate, cross_validate
from metasplit.scoring.classifier import fit_on_vectors
from metasplit.scoring.copies import copies_among, thumbnail
from metasplit.scoring.discriminant import PRIOR_EXAMPLES, Discriminant
from tests.helpers import relative_error


def clouds(counts, seed, first=0):
    """Classes whose examples differ most in four directions that all of them share."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    means = torch.randn(200, 32, generator=torch.Generator().manual_seed(0))[first + labels]
    noise = torch.randn(len(labels), 32, generator=torch.Generator().manual_seed(seed))
    return 1 + means + noise * torch.tensor([4.0] * 4 + [1.0] * 28), labels


def test_the_discriminant_is_the_cosine_under_the_shrunk_covariance():
    vectors, labels = clouds([1, 3, 7], 1)
    x, queries = F.normalize(vectors.double()), clouds([2, 2, 2], 2)[0].double()
    means = torch.stack([x[labels == label].mean(0) for label in range(3)])
    scatter = (x - means[labels]).T @ (x - means[labels])
    metric = (8 * 32 * scatter / scatter.trace() + PRIOR_EXAMPLES * torch.eye(32)).inverse()
    q, m = F.normalize(queries) - means.mean(0), means - means.mean(0)
    expected = q @ metric @ m.T / ((q @ metric * q).sum(1, keepdim=True) * (m @ metric * m).sum(1)).sqrt()
    assert relative_error(Discriminant.fit(vectors.double(), labels)(queries)[1], expected) < 1e-9


@pytest.mark.parametrize("counts", [[8] * 60, [4, 8, 20] * 20], ids=["equal", "unequal"])
def test_the_estimate_the_confidences_and_the_marks_hold_on_new_vectors(counts):
    (vectors, labels), (queries, truth) = clouds(counts, 1), clouds([40] * 60, 2)
    network, held_out, calibrated = fit_on_vectors(vectors, labels)
    probabilities, familiar = calibrated(*network(queries))
    confidences, is_right = probabilities.amax(1), (probabilities.argmax(1) == truth).double()
    means = torch.stack([vectors[labels == label].mean(0) for label in range(60)])
    assert is_right.mean() > (torch.cdist(queries, means).argmin(1) == truth).double().mean() + 0.05
    assert held_out.accuracy == pytest.approx(float(is_right.mean()), abs=0.07)
    gaps = torch.zeros(11).double().index_add(0, (10 * confidences).long(), is_right - confidences)
    assert gaps.abs().sum() / len(truth) < 0.08
    assert familiar.double().mean() > 0.9 and not calibrated(*network(-vectors[:50] - 3))[1].any()


def test_no_example_is_scored_by_a_fit_that_had_it_and_a_lone_one_is_in_every_fit():
    labels, fits = torch.repeat_interleave(torch.tensor([1, 2, 12])), []

    def remembering(known):
        fits.append(set(known.tolist()))
        outputs = F.one_hot(torch.full_like(labels, 2), 3).double()
        outputs[known] = F.one_hot(labels[known], 3).double()
        return outputs, outputs

    held_out = cross_validate(remembering, labels)
    assert (held_out.accuracy, held_out.confusions(), len(held_out.labels)) == (0.5, [(1, 2, 2)], 14)
    assert all(0 in rows and rows & {1, 2} for rows in fits)
    assert cross_validate(remembering, torch.arange(3)) is None


@pytest.mark.parametrize("shots", [1, 3])
def test_confidences_do_not_depend_on_the_size_of_a_heads_outputs_and_are_never_certain(shots):
    labels = torch.arange(4).repeat(shots)
    outputs = F.one_hot(labels).double()
    for size in (1e-4, 1e4):
        held_out = cross_validate(lambda _, size=size: (outputs, size * outputs), labels)
        confidence = calibrate(outputs, size * outputs, labels, held_out)(outputs, size * outputs / 2)[0].amax(1)
        odds = 3 * 13 if held_out else np.exp(12)  # 12 right answers of 12 count as 13 of 14
        assert confidence.tolist() == pytest.approx([odds**0.5 / (odds**0.5 + 3)] * len(labels))


@pytest.mark.parametrize("counts", [[3, 4, 2], [1500, 1500], [700, 2100, 900]])
def test_balanced_tasks_have_every_example_in_rounds_and_a_bounded_size(counts):
    labels = torch.repeat_interleave(torch.tensor(counts))
    tasks = balanced_tasks(labels)
    assert (labels[tasks].view(-1, len(counts)) == torch.arange(len(counts))).all()
    assert tasks.unique().tolist() == list(range(len(labels)))
    assert all(len(set(task)) == len(task) for task in tasks.tolist())
    assert max(tasks.shape[1], len(balanced_reference(labels))) <= LARGEST_TASK


def test_copies_are_found_in_any_form_and_pictures_from_a_fixed_camera_are_none():
    rng = np.random.default_rng(0)
    scenes = [Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((128, 96)) for _ in range(3)]
    scenes[0].save(jpeg := io.BytesIO(), "JPEG", quality=80)
    forms = Image.open(jpeg), scenes[0].resize((64, 48)), scenes[0].transpose(0), scenes[0].transpose(2)

    def found(pictures, labels):
        return copies_among(torch.tensor(np.stack(list(map(thumbnail, pictures)))), torch.tensor(labels)).tolist()

    assert found([*scenes, *forms], [0, 0, 1, 0, 0, 0, 0]) == [False] * 3 + [True] * 4
    parts = [scenes[0].copy() for _ in range(4)]
    for index, part in enumerate(parts):
        part.paste("white", (30 * index, 40, 30 * index + 3, 43))
    assert found([*parts, parts[0]], [0, 0, 1, 1, 0]) == [False] * 4 + [True]
