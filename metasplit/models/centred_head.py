"""The cross-entropy of a linear head on centred features of a fixed length, with its derivatives in closed form.

This is the default recipe's head. Autograd, which is the reference, takes two to three times as many operations.
"""

import torch
from torch import Tensor

from metasplit.meta.heads import one_hot
from metasplit.models.transforms import EPSILON


class CentredHead:
    """At one point. Tensors lead with the tasks, and `centred` is (tasks, examples, features)."""

    def __init__(self, centred: Tensor, matrix: Tensor, bias: Tensor, labels: Tensor, length: float) -> None:
        self._matrix, self._length = matrix, length
        self._inverse = (torch.linalg.vector_norm(centred, dim=2, keepdim=True).square() + EPSILON).rsqrt()
        self._unit = centred * self._inverse
        logs = torch.baddbmm(bias[:, None], self._unit, matrix.mT, alpha=length).log_softmax(2)
        self._chances = logs.exp()
        errors = (self._chances - one_hot(labels, matrix.shape[1], logs.dtype)) / labels.shape[1]
        self._errors = length * errors
        self._unit_grad = self._errors @ matrix
        self._radial = _dot(self._unit_grad, self._unit)

        self.loss = -logs.gather(2, labels[..., None]).mean((1, 2))
        self.centred_grad = self._inverse * self._unit_grad.addcmul(self._radial, self._unit, value=-1)
        self.matrix_grad, self.bias_grad = self._errors.mT @ self._unit, errors.sum(1)

    def changes(self, centred: Tensor, matrix: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How the three gradients change along this direction. Each local is the change of the quantity so named."""
        relative = centred * self._inverse
        growth = _dot(relative, self._unit)
        unit = relative.addcmul(growth, self._unit, value=-1)
        logits = torch.baddbmm(bias[:, None], unit, self._matrix.mT, alpha=self._length)
        logits = logits.baddbmm_(self._unit, matrix.mT, alpha=self._length)
        weighted = self._chances * logits
        errors = weighted.addcmul(self._chances, weighted.sum(2, keepdim=True), value=-1) / centred.shape[1]
        unit_grad = (self._errors @ matrix).baddbmm_(errors, self._matrix, alpha=self._length)
        radial = (unit_grad * self._unit).addcmul_(self._unit_grad, unit).sum(2, keepdim=True)
        across = unit_grad.addcmul_(radial, self._unit, value=-1).addcmul_(self._radial, unit, value=-1)
        centred_grad = (self._inverse * across).addcmul_(growth, self.centred_grad, value=-1)
        matrix_grad = (self._errors.mT @ unit).baddbmm_(errors.mT, self._unit, alpha=self._length)
        return centred_grad, matrix_grad, errors.sum(1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(2, keepdim=True)
