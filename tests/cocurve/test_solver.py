import itertools

import pytest
import torch

from dsprune.cocurve.published.solver import solve

NO_CAP = torch.tensor([torch.inf], dtype=torch.float64)


def problem(seed, count=9):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 12, generator=generator, dtype=torch.float64) + 0.3
    features *= torch.rand(count, 1, generator=generator) + 0.5
    return features @ features.T, torch.randint(1, 4, (count,), generator=generator).double()


def damage(fisher, units, interaction=1):
    block = fisher[list(units)][:, list(units)]
    return ((1 - interaction) * block.trace() + interaction * block.sum()).item() / 2


def unguarded(fisher, interaction, costs, budget):
    return (
        solve(fisher, interaction, costs, budget, torch.zeros(len(costs), dtype=int), NO_CAP)
        .nonzero()
        .flatten()
        .tolist()
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("interaction", [0, 0.3, 1])
def test_each_step_is_the_best_by_brute_force_within_the_caps(seed, interaction):
    (fisher, costs), layers, caps = problem(seed), torch.arange(9) // 3, torch.tensor([0.0, 4.0, 5.0]).double()
    chosen = []
    while costs[chosen].sum() < 6:
        options = [
            ((damage(fisher, [*chosen, unit], interaction) - damage(fisher, chosen, interaction)) / costs[unit], unit)
            for unit in set(range(9)) - set(chosen)
            if sum(costs[each] for each in [*chosen, unit] if layers[each] == layers[unit]) <= caps[layers[unit]]
        ]
        if not options:
            break
        chosen.append(min(options)[1])
    assert solve(fisher, interaction, costs, 6, layers, caps).nonzero().flatten().tolist() == sorted(chosen)


def test_it_comes_near_the_best_of_all_subsets_and_reaches_it_without_edges():
    ratios, blind = [], []
    for fisher, _ in map(problem, range(30)):
        best, best_diagonal = (
            min(damage(fisher, units, edges) for units in itertools.combinations(range(9), 4)) for edges in (1, 0)
        )
        diagonal = unguarded(fisher, 0, torch.ones(9), 4)
        assert damage(fisher, diagonal, 0) == pytest.approx(best_diagonal)
        ratios.append(damage(fisher, unguarded(fisher, 1, torch.ones(9), 4)) / best)
        blind.append(damage(fisher, diagonal) / best)
    assert sum(ratios) / 30 < 1.15 < sum(blind) / 30


def test_two_units_that_back_each_other_up_are_not_both_removed():
    features = torch.tensor([[1.0, 0, 0], [1.01, 0, 0], [0, 1.3, 0], [0, 0, 5]])
    assert unguarded(features @ features.T, 0, torch.ones(4), 2) == [0, 1]
    assert unguarded(features @ features.T, 1, torch.ones(4), 2) == [0, 2]
