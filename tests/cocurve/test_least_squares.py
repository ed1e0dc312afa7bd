import pytest
import torch

from dsprune.cocurve.least_squares import elimination_order, removal_costs, ridge


def problem(tokens=400, features=12):
    torch.manual_seed(0)
    mixed = torch.randn(tokens, features, dtype=torch.float64) @ torch.randn(features, features, dtype=torch.float64)
    return mixed * torch.randn(features).exp(), torch.randn(5, features, dtype=torch.float64)


def saliencies(inputs, weight, width):
    return torch.stack(
        [(x @ w.T).square().sum() for x, w in zip(inputs.split(width, 1), weight.split(width, 1), strict=True)]
    )


def test_ridge_equals_the_textbook_solution():
    inputs, weight = problem()
    gram, cross = inputs.T @ inputs, inputs.T @ (inputs @ weight.T + torch.randn(400, 5))
    torch.testing.assert_close(ridge(gram, cross, 0.3), torch.linalg.solve(gram + 0.3 * gram.diag().diag(), cross).T)


@pytest.mark.parametrize("width", [1, 3])
def test_costs_equal_greedy_elimination_by_brute_force(width):
    inputs, weight = problem()
    outputs, left, expected, error = inputs @ weight.T, list(range(12 // width)), {}, 0

    def error_with(units):
        kept = inputs[:, [unit * width + offset for unit in units for offset in range(width)]]
        return (outputs - kept @ kept.pinverse() @ outputs).square().sum().item()

    while left:
        grown, unit = min((error_with([other for other in left if other != unit]), unit) for unit in left)
        expected[unit], error = grown - error, grown
        left.remove(unit)
    costs = removal_costs(inputs.T @ inputs, weight, saliencies(inputs, weight, width), damping=1e-12)
    assert dict(enumerate(costs.tolist())) == pytest.approx(expected, rel=1e-4)
    if width == 1:
        assert elimination_order(inputs.T @ inputs, weight, 1e-12).tolist() == list(expected)


def test_two_units_that_back_each_other_up_are_not_both_removed():
    torch.manual_seed(0)
    inputs, weight = torch.randn(400, 4), torch.tensor([[1.0, 1.0, 1.3, 5.0]])
    inputs[:, 1] = inputs[:, 0]
    alone = saliencies(inputs, weight, 1)
    assert set(alone.argsort()[:2].tolist()) == {0, 1}
    assert set(removal_costs(inputs.T @ inputs, weight, alone, 0.01).argsort()[:2].tolist()) in ({0, 2}, {1, 2})


def test_a_gram_matrix_that_rounding_made_indefinite_is_survived():
    torch.manual_seed(0)
    inputs = (torch.randn(2000, 1) + 0.01 * torch.randn(2000, 600)).bfloat16()
    gram, wanted = (inputs.T @ inputs).float(), inputs[:, :1].float()
    assert torch.linalg.cholesky_ex(gram + 0.01 * gram.diag().diag()).info
    assert (inputs.float() @ ridge(gram, gram[:, :1], 0.01).T - wanted).norm() < 0.05 * wanted.norm()


def test_dead_and_duplicate_features_and_too_few_tokens_are_survived():
    inputs, weight = (matrix.float() for matrix in problem(tokens=5))
    inputs[:, 0], inputs[:, 2] = 0, inputs[:, 1]
    gram, outputs = inputs.T @ inputs, inputs @ weight.T
    fitted = ridge(gram, inputs.T @ outputs, 0.01)
    assert (inputs @ fitted.T - outputs).norm() < 0.05 * outputs.norm()
    assert not fitted[:, 0].any()
    costs = removal_costs(gram, weight, saliencies(inputs, weight, 1), 0.01)
    assert costs.isfinite().all()
    assert costs[0] == 0
