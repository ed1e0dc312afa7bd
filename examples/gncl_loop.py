"""GNCL-Opt in your own DeepSpeed loop: pruning the hidden units of a small regression network.

python examples/gncl_loop.py
deepspeed --num_gpus 2 examples/gncl_loop.py
"""

import os

import deepspeed
import torch
from torch import Tensor, nn

from dsprune import GNCLOpt
from dsprune.digs import gates
from dsprune.parallel.world import join_world
from dsprune.parallel.zero import start_deepspeed

UNITS, TARGET, MICRO_BATCH = 64, 0.5, 256


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, UNITS), nn.Linear(UNITS, 1)

    def forward(self, inputs: Tensor, gate_values: Tensor) -> Tensor:
        return self.down(self.up(inputs).tanh() * gate_values).squeeze(-1)


def main() -> None:
    # These two stand in for your own deepspeed.init_distributed(), and also work with no launcher.
    join_world()
    start_deepspeed()
    torch.manual_seed(0)
    network = Network()
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
    }
    engine = deepspeed.initialize(
        model=network, optimizer=torch.optim.AdamW(network.parameters(), 1e-2), config=config
    )[0]

    logits = torch.full([UNITS], 3.0, device=engine.device, requires_grad=True)  # outside the engine
    gncl = GNCLOpt(engine, logits, torch.optim.Adam([logits], 5e-2), c_g=0.01)

    torch.manual_seed(engine.global_rank)
    sparsity = 0.0
    while sparsity < TARGET and engine.global_steps < 2000:
        inputs = torch.randn(MICRO_BATCH, 8, device=engine.device)
        noise = gates.logistic_noise(seed=0, step=engine.global_steps, ids=torch.arange(UNITS)).to(engine.device)

        for_task, for_pruning = gncl.branches()
        task_loss = (engine(inputs, gates.sample(for_task, noise)) - inputs[:, 0].sin()).square().mean()
        pruning_loss = gates.keep_probability(for_pruning).mean()
        engine.backward(task_loss + pruning_loss)  # the plain sum: λ is applied inside the backward pass
        engine.step()
        solution = gncl.step()

        sparsity = 1 - gates.keep_probability(logits).mean().item()
        if solution and (engine.global_steps % 50 == 0 or sparsity >= TARGET) and os.environ["RANK"] == "0":
            state = f"sparsity {sparsity:.1%}, loss {task_loss:.4f}, λ {solution.multiplier:.3f}"
            print(f"step {engine.global_steps}: {state}")


if __name__ == "__main__":
    main()
