import math

import pytest
import torch

from dsprune.digs import gates
from dsprune.digs.head_ties import HeadTies
from dsprune.digs.multiplier import Aim, FixedNorm, Geometry, solve
from dsprune.models.architecture import Architecture
from dsprune.units.layout import Units
from tests import tiny
from tests.digs.published import published_multiplier


def test_the_multiplier_follows_the_published_formula_and_meets_its_target():
    generator, outcomes = torch.Generator().manual_seed(0), set()
    for _ in range(400):
        scale, previous, norm = (3 * torch.randn(3, generator=generator)).exp().tolist()
        task, prune = torch.randn(2, 5, generator=generator, dtype=torch.float64)
        prune *= 1e-3 * scale
        solution = solve(previous, Geometry.of(task, prune), Aim(norm))
        total = task + solution.multiplier * prune
        assert solution.multiplier == pytest.approx(
            published_multiplier(previous, task, prune, norm), rel=1e-6, abs=1e-6
        )
        assert solution.norm == pytest.approx(total.norm().item())
        outcomes.add((solution.feasible, solution.multiplier > 0))
        if solution.multiplier > 0 and solution.feasible:
            assert total.norm().item() == pytest.approx(norm, rel=1e-8)
            assert total @ prune > 0
        elif solution.multiplier > 0:
            assert torch.cosine_similarity(total, prune, 0, eps=1e-30).item() == pytest.approx(0, abs=1e-6)
    assert len(outcomes) == 4


def test_retreating_meets_the_same_norm_from_the_other_side():
    task, prune = torch.tensor([-5.0, 3.0]), torch.tensor([2.0, 0.0])
    multipliers = [solve(0, Geometry.of(task, prune), Aim(5, retreat)).multiplier for retreat in (False, True)]
    assert multipliers == pytest.approx([4.5, 0.5])


def test_the_fixed_norm_eases_off_as_gates_saturate():
    rule, early = FixedNorm(2.0), Geometry(0, 1, 1e-3)
    rule.observe(solve(0, early, rule.aim(early)))
    norms = [rule.aim(Geometry(0, 1, size)).norm for size in (1e-3, 1e-6, 0)]
    assert norms == pytest.approx([2, 1, 0], rel=2e-3)
    assert solve(7, Geometry.of(torch.ones(2), torch.zeros(2)), Aim(1)).multiplier == 7


@pytest.mark.parametrize("logit", [-4.0, -1.0, 0.5, 3.0])
def test_closed_forms_match_the_samples(logit):
    logits = torch.tensor(logit)
    noise = gates.logistic_noise(0, 0, torch.arange(400_000))
    samples = gates.sample(logits, noise)
    assert gates.keep_probability(logits).item() == pytest.approx((samples > 0).float().mean().item(), abs=3e-3)
    for scale in 1, 0.3:
        assert gates.mean(logits, scale).item() == pytest.approx(
            gates.sample(logits, scale * noise).mean().item(), abs=3e-3
        )


def test_noise_depends_on_the_seed_the_step_and_the_unit_alone():
    ids = torch.arange(20_000)
    noise = gates.logistic_noise(1, 2, ids)
    assert torch.equal(gates.logistic_noise(1, 2, ids[5::7]), noise[5::7])
    assert noise.std().item() == pytest.approx(math.pi / math.sqrt(3), rel=0.03)
    others = [gates.logistic_noise(*key) for key in [(2, 1, ids), (1, 3, ids), (2, 2, ids), (1, 2, ids + 1)]]
    assert torch.corrcoef(torch.stack([noise, *others])).fill_diagonal_(0).abs().max() < 0.03


def test_tied_heads_agree_by_rank_and_closed_groups_have_no_say():
    units = Units(Architecture(tiny.model(num_hidden_layers=1, num_attention_heads=6, num_key_value_heads=3).config))
    logits = torch.randn(units.count)
    logits[:9] = torch.tensor([30, 30, -30, 1, 5, 7, -3, 9, 8])
    tied = HeadTies(units, torch.device("cpu"))(logits, strength=1)
    torch.testing.assert_close(tied[3:9], torch.tensor([-1.0, 6, 6, -1, 6, -1]), atol=1e-4, rtol=0)
    assert torch.equal(tied[9:], logits[9:])
