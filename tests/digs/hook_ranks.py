"""Run on every rank: GNCL-Opt and L0-Dual on a real ZeRO-3 engine, against their formulas in plain torch."""

import copy

import deepspeed
import pytest
import torch

from dsprune import GNCLOpt
from dsprune.digs import gates
from dsprune.digs.dual import BETAS, Dual
from dsprune.digs.hook import GateHook
from dsprune.digs.multiplier import SATURATION_EPS
from dsprune.parallel.world import join_world
from dsprune.parallel.zero import start_deepspeed
from examples.gncl_loop import UNITS, Network
from tests.digs.published import published_multiplier

ROWS, STEPS, POISONED_STEP = 24, 12, 5


def losses(network, for_task, for_pruning, inputs, step):
    gate_values = gates.sample(for_task, gates.logistic_noise(0, step, torch.arange(UNITS)))
    return (network(inputs, gate_values) - inputs[:, 0].sin()).square().mean(), gates.keep_probability(
        for_pruning
    ).mean()


def start(world, accumulation):
    torch.manual_seed(0)
    network, data, first = Network(), torch.randn(STEPS, ROWS, 8), torch.randn(UNITS)
    plain = copy.deepcopy(network)
    config = {
        "train_micro_batch_size_per_gpu": ROWS // world.size // accumulation,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000},
    }
    engine = deepspeed.initialize(
        model=network, optimizer=torch.optim.AdamW(network.parameters(), 1e-2), config=config
    )[0]
    return engine, plain, data, first.clone().requires_grad_(), first.clone().requires_grad_()


def compare(world, accumulation, c_g):
    engine, plain, data, logits, plain_logits = start(world, accumulation)
    gncl = GNCLOpt(engine, logits, torch.optim.SGD([logits], 1.0), c_g)
    plain_optimizers = torch.optim.AdamW(plain.parameters(), 1e-2), torch.optim.SGD([plain_logits], 1.0)
    multiplier, first_norm, seen = 0.0, None, set()
    for step, inputs in enumerate(data):
        before = logits.detach().clone()
        if step == POISONED_STEP:
            inputs[0] = torch.nan  # in one micro-batch of one rank
        solutions = []
        for part in inputs.view(world.size, accumulation, -1, 8)[world.rank]:
            engine.backward(sum(losses(engine, *gncl.branches(), part, step)))
            engine.step()
            solutions.append(gncl.step())
        solution = solutions.pop()
        assert not any(solutions)
        if step == POISONED_STEP:
            assert solution is None
        else:
            task, pruning = losses(plain, plain_logits, plain_logits, inputs, step)
            grads = [torch.autograd.grad(loss, plain_logits, retain_graph=True)[0].double() for loss in (task, pruning)]
            first_norm = first_norm or grads[1].norm().item()
            target = c_g * grads[1].norm().item() / (grads[1].norm().item() + SATURATION_EPS * first_norm)
            multiplier = published_multiplier(multiplier, *grads, target)
            (task + multiplier * pruning).backward()
            for optimizer in plain_optimizers:
                optimizer.step()
                optimizer.zero_grad()
            seen.add((solution.feasible, multiplier > 0))
            if solution.feasible and multiplier > 0:
                assert (logits - before).norm().item() == pytest.approx(target, rel=1e-4)
        assert gncl.multiplier == pytest.approx(multiplier, rel=1e-3, abs=1e-5)
        assert len(set(world.gather(gncl.multiplier))) == 1
        torch.testing.assert_close(logits, plain_logits, atol=1e-5, rtol=0)
    for ours, theirs in zip(engine.module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(deepspeed.utils.safe_get_full_fp32_param(ours), theirs, atol=1e-5, rtol=0)
    engine.destroy()
    return seen


def compare_dual(world, cap, clip):
    """Against the published Lagrangian under autograd, with torch's Adam ascending its two multipliers."""
    engine, plain, data, logits, plain_logits = start(world, 2)
    dual = Dual(0.1, 0.6, lr=0.5, ramp=0.5, cap=cap, clip=clip)
    hook = GateHook(engine, logits, torch.optim.SGD([logits], 1.0), dual)
    multipliers = torch.zeros(2, requires_grad=True)
    optimizers = [
        torch.optim.AdamW(plain.parameters(), 1e-2),
        torch.optim.SGD([plain_logits], 1.0),
        torch.optim.Adam([multipliers], 0.5, BETAS, maximize=True),
    ]
    clipped = False
    for step, inputs in enumerate(data):
        dual.steer(step / STEPS, 1 - gates.keep_probability(logits).mean().item())
        for part in inputs.view(world.size, 2, -1, 8)[world.rank]:
            engine.backward(sum(losses(engine, *hook.branches(), part, step)))
            engine.step()
            solution = hook.step()
        task, kept = losses(plain, plain_logits, plain_logits, inputs, step)
        gap = 1 - kept - min(0.1 + step / STEPS, 0.6)
        (task + multipliers[0] * gap + multipliers[1] * gap**2).backward()
        clipped |= bool(torch.nn.utils.clip_grad_norm_(plain_logits, clip or 1e9) > (clip or 1e9))
        assert solution.norm == pytest.approx(plain_logits.grad.norm().item(), rel=1e-3)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        multipliers.data.clamp_(-(cap or 1e9), cap or 1e9)
        assert dual.multipliers == pytest.approx(multipliers.tolist(), rel=1e-3, abs=1e-4)
        torch.testing.assert_close(logits, plain_logits, atol=1e-4, rtol=0)
    assert (clipped, max(dual.multipliers) == cap) == (bool(clip), bool(cap))
    engine.destroy()


if __name__ == "__main__":
    world = join_world()
    start_deepspeed()
    seen = set().union(*(compare(world, accumulation, c_g) for accumulation in (1, 3) for c_g in (0.3, 0.03, 0.003)))
    assert seen >= {(True, True), (False, True), (False, False)}, seen
    for cap, clip in (None, None), (1.0, None), (None, 0.05):
        compare_dual(world, cap, clip)
