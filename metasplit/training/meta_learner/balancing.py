"""Orders a user's examples so that each fold, and each minibatch, has its share of every class.

A method's windows are runs of consecutive examples, and `train` draws its tasks in such an order to begin with.
"""

import torch
from torch import Tensor

from metasplit.meta.algorithm import Algorithm
from metasplit.training.meta_learner.examples import Examples, are_probabilities


def balanced_positions(targets: Examples, algorithm: Algorithm, sizes: list[int], has_folds: bool) -> Tensor:
    """(tasks, examples). `sizes` are those of the sets that the user gave, which only folds may mix."""
    first = next(iter(targets.tensors.values()))
    positions = torch.arange(first.shape[1]).repeat(len(first), 1)
    if has_folds or (algorithm.split != "own" and algorithm.test_loop.batch is not None):
        for task, classes in enumerate(_classes(targets)):
            if has_folds:
                positions[task] = _interleaved(classes, len(algorithm.splits))
            else:
                sets = zip(positions[task].split(sizes), classes.split(sizes), strict=True)
                positions[task] = torch.cat(
                    [own[_interleaved(part, 1)] if _is_grouped(part) else own for own, part in sets]
                )
    return positions.to(first.device)


def _classes(targets: Examples) -> list[Tensor]:
    """Each task's, by the first of the targets that has classes. A regression has none."""
    for tensor in targets.tensors.values():
        values = tensor.detach().cpu()
        if values.is_floating_point() and values.ndim == 3 and are_probabilities(values):
            values = values.argmax(2)
        found = [task.reshape(len(task), -1).double().unique(dim=0, return_inverse=True)[1] for task in values]
        # Floats that repeat are labels too, as for binary cross-entropy.
        if any(task.max() + 1 < len(task) for task in found):
            return found
    return []


def _interleaved(classes: Tensor, folds: int) -> Tensor:
    """An order that gives each fold its share of every class. Examples that already alternate keep their order."""
    counts = classes.unique(return_counts=True)[1]
    by_class = classes.argsort(stable=True)
    fold, progress = torch.empty_like(classes), torch.empty(len(classes))
    turns = (torch.arange(len(classes)) % folds).split(counts.tolist())
    for members, own in zip(by_class.split(counts.tolist()), turns, strict=True):
        fold[members], progress[members] = own.sort().values, (torch.arange(len(members)) + 0.5) / len(members)
    return (fold + progress).argsort(stable=True)


def _is_grouped(classes: Tensor) -> bool:
    return 0 < len(classes.unique_consecutive()) == len(classes.unique())
