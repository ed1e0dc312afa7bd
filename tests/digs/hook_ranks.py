"""Run on every rank: GNCL-Opt on a real ZeRO-3 engine, against two backward passes in plain torch."""

import copy

import deepspeed
import pytest
import torch

from dsprune import GNCLOpt
from dsprune.digs import gates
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


def compare(world, accumulation, c_g):
    torch.manual_seed(0)
    network, data, start = Network(), torch.randn(STEPS, ROWS, 8), torch.randn(UNITS)
    plain = copy.deepcopy(network)
    logits, plain_logits = start.clone().requires_grad_(), start.clone().requires_grad_()
    config = {
        "train_micro_batch_size_per_gpu": ROWS // world.size // accumulation,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000},
    }
    engine = deepspeed.initialize(
        model=network, optimizer=torch.optim.AdamW(network.parameters(), 1e-2), config=config
    )[0]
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
    for ours, theirs in zip(network.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(deepspeed.utils.safe_get_full_fp32_param(ours), theirs, atol=1e-5, rtol=0)
    engine.destroy()
    return seen


if __name__ == "__main__":
    world = join_world()
    start_deepspeed()
    seen = set().union(*(compare(world, accumulation, c_g) for accumulation in (1, 3) for c_g in (0.3, 0.03, 0.003)))
    assert seen >= {(True, True), (False, True), (False, False)}, seen
