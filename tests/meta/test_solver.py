import pytest
import torch

from metasplit.meta.solver import conjugate_gradient
from metasplit.meta.task import Curvature


def solve(matrices, targets, steps):
    return conjugate_gradient(Curvature(lambda v: (matrices @ v[..., None])[..., 0]), targets, steps)


def positive_definite(tasks, size):
    root = torch.randn(tasks, size, size, dtype=torch.float64)
    return root @ root.mT / size + torch.eye(size)


@pytest.mark.parametrize("steps", [12, 300])
@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_matches_a_dense_solve_and_stays_there(steps, scale):
    matrices, targets = positive_definite(5, 10), torch.randn(5, 10, dtype=torch.float64)
    solution = solve(matrices, scale * targets, steps)
    torch.testing.assert_close(solution.value / scale, torch.linalg.solve(matrices, targets), rtol=1e-9, atol=1e-11)
    assert solution.residual.max() < 1e-9
    assert not solution.fell_back.any()


def test_a_zero_right_hand_side_gives_zero_and_disturbs_no_other_task():
    matrices, targets = positive_definite(2, 4), torch.tensor([[0.0] * 4, [1.0] * 4], dtype=torch.float64)
    solution = solve(matrices, targets, 6)
    torch.testing.assert_close(solution.value, torch.linalg.solve(matrices, targets))
    assert solution.fell_back.tolist() == [False, False]


def test_non_positive_curvature_keeps_the_last_iterate_or_else_the_target():
    matrices = torch.diag_embed(torch.tensor([[-2.0, 1], [4, -1], [2, 4]]))
    solution = solve(matrices, torch.ones(3, 2), 5)
    torch.testing.assert_close(solution.value, torch.tensor([[1, 1], [2 / 3, 2 / 3], [1 / 2, 1 / 4]]))
    assert solution.fell_back.tolist() == [True, True, False]


def test_reports_the_true_residual_and_no_steps_give_the_target():
    matrices, targets = positive_definite(3, 10), torch.randn(3, 10, dtype=torch.float64)
    solution = solve(matrices, targets, 2)
    left = targets - (matrices @ solution.value[..., None])[..., 0]
    torch.testing.assert_close(solution.residual, left.norm(dim=1) / targets.norm(dim=1))
    assert torch.equal(solve(matrices, targets, 0).value, targets)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_last_product_is_made_only_for_the_residual(steps):
    matrices, targets, made = positive_definite(3, 10), torch.randn(3, 10, dtype=torch.float64), []

    def product(v):
        return (matrices @ v[..., None])[..., 0]

    matrix = Curvature(lambda v: made.append(1) or product(v), lambda v: (v * product(v)).sum(1, keepdim=True))
    expected, found = solve(matrices, targets, steps), conjugate_gradient(matrix, targets, steps, with_residual=False)
    assert len(made) == steps - 1 and found.residual is None and torch.equal(found.value, expected.value)
    assert torch.equal(conjugate_gradient(matrix, targets, steps).residual, expected.residual)
