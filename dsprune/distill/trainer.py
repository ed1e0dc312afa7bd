"""One ZeRO-3 engine, for one shape of student."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from torch import Tensor

from dsprune.config import Settings
from dsprune.data import Batch
from dsprune.distill import fp8
from dsprune.distill.checkpoint import StudentState
from dsprune.distill.loss import Loss, Vocabulary, cross_entropy, divergence, rescaled_softmax
from dsprune.distill.pair import Pair, Quality, micro_batches
from dsprune.distill.pieces import Pieces
from dsprune.distill.teacher_cache import TeacherCache
from dsprune.models.source import ModelSource
from dsprune.models.tower import Tower
from dsprune.parallel import blocks, zero
from dsprune.parallel.attention import choose_attention
from dsprune.parallel.ds_config import engine_config
from dsprune.parallel.hardware import release_memory
from dsprune.parallel.memory import Footprint
from dsprune.parallel.split import piece
from dsprune.parallel.tensor import ModelShare
from dsprune.parallel.world import World


class Trainer:
    def __init__(
        self,
        world: World,
        settings: Settings,
        start: StudentState,
        teacher: ModelSource,
        stage_tokens: float,
        supervised: bool = False,
    ) -> None:
        """What is compiled follows from the whole stage's tokens, so that a resumed run rounds as the first did."""
        self.world, self.settings, self.start = world, settings, start
        self.optimizer_steps = start.optimizer_steps
        release_memory()
        zero.start_deepspeed()
        config = engine_config(settings, start.model.architecture, world)
        self._vocabulary_size = min(model.architecture.vocabulary for model in (start.model, teacher))
        self.share = self._share_of(start.model)
        self.pieces = Pieces(world.data.size, world.tensor.size, self.share.split.divisions)
        self.student = self._load(self.share, config, passes=3 * stage_tokens)
        layers = self.student.get_submodule(start.model.architecture.family.layers)
        footprint = Footprint(settings, start.model.architecture, teacher.architecture, world.machine, is_present=True)
        share = footprint.recomputed(settings.micro_batch, settings.runtime.recompute, settings.runtime.frugal)
        self.recomputed = round(share * len(layers))
        blocks.recompute_blocks(layers[: self.recomputed])
        frozen = start.model.architecture.frozen(settings.train.freeze_embeddings)
        self.trained = [name for name in start.model.architecture.shapes if name not in frozen]
        for name, parameter in self.student.named_parameters():
            parameter.requires_grad &= name not in frozen
        # ZeRO-3 takes a block's gradients once its input has one. Without this, the first block's are taken too early.
        self.student.enable_input_require_grads()
        head_flops = 6 * settings.tokens / world.size * teacher.architecture.embedding_parameters
        compile_loss = blocks.repays_compiling(head_flops, world.device, settings.runtime.compile)
        kernels: Any = (
            torch.compile(kernel) if compile_loss else kernel
            for kernel in (divergence, cross_entropy, rescaled_softmax)
        )
        dtype = getattr(torch, settings.dtype)
        self.towers = [Tower.of(source, dtype, world.device) for source in (start.model, teacher)]
        ours, theirs = self.towers
        if ours and theirs and (ours.key != theirs.key or settings.images.prune_tower):
            ours.load()  # its checkpoint may be gone before this rank meets an image
        pair = Pair(
            self.student,
            self._load(self._share_of(teacher), config, passes=settings.tokens),
            self.towers,
            Loss(1 if supervised else settings.train.cross_entropy, *kernels),
            Vocabulary(
                world.tensor,
                self.share.split.vocabulary.bounds[world.tensor.rank],
                -(-self._vocabulary_size // world.tensor.size),
            ),
        )
        self._fp8 = fp8.Switch(
            pair.teacher.get_submodule(teacher.architecture.family.layers), settings.train.fp8_teacher
        )
        self._cache = (
            TeacherCache(settings, world) if settings.train.teacher_cache and pair.loss.needs_teacher else None
        )
        for model in pair.student, pair.teacher:
            deepspeed.zero.register_external_parameter(pair, model.get_output_embeddings().weight)
        self.engine = zero.start_engine(pair, self._optimizer(), config, world)
        zero.restore_masters(self.student, self.share.weights, world)
        release_memory()
        moments = {name: self.share.split.share(tensors, world.tensor.rank) for name, tensors in start.moments.items()}
        zero.restore_moments(self.engine, self.student, moments, start.optimizer_steps, world)

    def step(
        self, rows: Batch, scored_tokens: float, lr: float, after_backward: Callable[[], None] | None
    ) -> tuple[Tensor, bool]:
        """One optimizer step on this rank's rows. `scored_tokens` counts those of all ranks.

        Returns this rank's summed loss and the gradient's norm, on the device, and whether the step was applied.
        """
        engine, device = self.engine, self.world.device
        for group in engine.optimizer.param_groups:
            group["lr"] = lr
        count = engine.gradient_accumulation_steps()
        # The engine averages over ranks and micro-batches, and the loss is a mean over all their tokens.
        scale = count * self.world.data.size / scored_tokens
        figures = torch.zeros(2, dtype=torch.float64, device=device)
        parts = micro_batches(rows, slice(None), self.settings.micro_batch, count, device)
        for part in self._cache.serving(rows, parts) if self._cache else parts:
            loss_sum = engine(part)
            # A loss that is not finite must spoil the gradient, for that is what makes all ranks skip the step.
            engine.backward(loss_sum * (scale + 0 * loss_sum.detach()))
            if after_backward and engine.is_gradient_accumulation_boundary():
                after_backward()
            engine.step()
            figures[0] += loss_sum.detach()
        if applied := engine.was_step_applied():
            self.optimizer_steps += 1
            figures[1] += engine.get_global_grad_norm()
        return figures, applied

    @torch.no_grad()
    def validate(self, batch: Batch) -> Quality:
        """All ranks pass the same batch, and each scores its share."""
        world, size = self.world, self.settings.micro_batch
        count = -(-len(batch) // (size * world.data.size))
        parts = micro_batches(batch, slice(world.data.rank, None, world.data.size), size, count, world.device)
        with torch.compiler.set_stance("eager_on_recompile"), self._fp8.off():
            sums = torch.stack([self.engine(part) for part in parts]).sum(0)
        return Quality.of(world.total(*sums.tolist()))

    def piece_writer(self, stem: Path, moment: str | None, held: bool) -> Callable[[], Path]:
        """Take this rank's weights or Adam moment as they are now: `held` in the host's memory, or else into the file.

        The function that is returned gives the complete file.
        """
        world, weights = self.world, self.share.split.share(self.start.model.weights, self.world.tensor.rank)
        dtypes = dict.fromkeys(self.trained, torch.float32)
        frozen = {  # as they came, since the working copy may be rounded
            name: weights.flat(name, *piece(shape.numel(), world.data.rank, world.data.size))
            for name, shape in weights.shapes.items()
            if moment is None and name not in dtypes
        }
        dtypes |= {name: tensor.dtype for name, tensor in frozen.items()}
        parts = itertools.chain(zero.own_pieces(self.student, moment, world), frozen.items())
        write = partial(self.pieces.write, stem, world.rank, weights.shapes, dtypes)
        if held:
            return partial(write, [(name, part.to("cpu", copy=True)) for name, part in parts])
        path = write(parts)
        return lambda: path

    def close(self) -> None:
        if self._cache:
            self._cache.flush()
        self.engine.destroy()

    def _share_of(self, source: ModelSource) -> ModelShare:
        seq_len = self.settings.seq_len if self.settings.runtime.sequence_parallel else None
        return ModelShare.of(source, self.world.tensor, self._vocabulary_size, seq_len)

    def _load(self, source: ModelShare, config: dict[str, Any], passes: float) -> Any:
        settings, world = self.settings, self.world
        dtype = getattr(torch, settings.dtype)
        model = zero.load_sharded(source, dtype, world, config)
        choose_attention(model, world.device, dtype, settings.seq_len)
        layers = model.get_submodule(source.architecture.family.layers)
        # Torch 2.11 compiles megatron's layers without complaint, and the model then trains wrongly.
        policy = "never" if world.tensor.size > 1 and torch.__version__ < "2.13" else settings.runtime.compile
        blocks.compile_blocks(layers, source.architecture, passes / world.size, world.device, policy)
        return model

    def _optimizer(self) -> torch.optim.AdamW:
        train = self.settings.train
        trained = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if len(p.ds_shape) > 1], "weight_decay": train.weight_decay},
            {"params": [p for p in trained if len(p.ds_shape) == 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, train.lr, train.betas, train.eps, fused=True)
