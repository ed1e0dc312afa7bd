"""What a rank needs at its peak, from shapes and settings alone, and the micro-batch that follows from it."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from dsprune.config import Settings
from dsprune.console import gibibytes
from dsprune.errors import DoesNotFit
from dsprune.manifest import Outset
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.parallel.attention import uses_matmul_attention
from dsprune.parallel.blocks import repays_compiling
from dsprune.parallel.ds_config import ds_values
from dsprune.parallel.hardware import CHUNK_LOGITS, Machine

Recompute = bool | Literal["as-needed"]
_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 16384}  # matrix products gain nothing from more
# Tokens × a block's weights at which a GPU takes as long over a block as Python does. Below that it waits.
_BUSY = 4e11
_RECOMPUTING = 0.2  # of all blocks adds this share to a step's time
_PROCESS_BYTES = {"cpu": 0.55 * 2**30, "cuda": 2 * 2**30}  # the libraries; the CUDA context and NCCL's buffers
_OFFLOAD = " --ds-config ds_configs/zero3-offload.json moves the optimizer off the GPU."
_HEADROOM = 0.9  # the share of the memory that the defaults fill
_SLACK = {"cpu": 0.25, "cuda": 0.15}  # of what is allocated and freed in every step


@dataclass(frozen=True)
class Footprint:
    settings: Settings
    student: Architecture
    teacher: Architecture
    machine: Machine
    outset: Outset | None = None
    is_present: bool = False  # `student` is the model in training, not the one that the run begins with

    def fitted(self) -> dict[str, Any]:
        """Defaults for the settings that trade memory for speed. Refuses a run that cannot fit with any."""
        settings, runtime, room = self.settings, self.settings.runtime, _HEADROOM * self.machine.memory
        rows = -(-settings.batch_rows // self._data_ranks)
        given = settings.micro_batch
        if not given and (accumulation := self._ds.get("gradient_accumulation_steps")):
            given = -(-rows // int(accumulation))
        block = self.student.block_parameters / len(self.student.layers) / settings.tp
        busy = _BUSY / block * (self.machine.kind == "cuda")
        most = max(1, int(max(busy, _ENOUGH_TOKENS[self.machine.kind] * settings.tp)) // settings.seq_len)
        sizes = [given] if given else [size for size in range(min(most, rows), 0, -1) if rows % size == 0]
        recomputing: list[Recompute] = [False, "as-needed"] if runtime.recompute is None else [runtime.recompute]
        frugal = [False, True] if runtime.frugal is None else [runtime.frugal]
        choices = [(size, again, lean) for again in recomputing for size in sizes for lean in frugal]  # fastest first
        if self.machine.kind == "cpu":
            choices.sort(key=lambda each: (each[2], bool(each[1])))  # there, frugality halves the speed
        else:
            choices.sort(
                key=lambda each: (
                    max(1, busy / (each[0] * settings.seq_len)) * (1 + _RECOMPUTING * self.recomputed(*each))
                )
            )
        choice = next((each for each in choices if sum(self.training(*each).values()) <= room), choices[-1])
        self._refuse_beyond_memory("Training", self.training(*choice), _OFFLOAD * (self.machine.kind == "cuda"))
        return dict(zip(("micro_batch", "runtime.recompute", "runtime.frugal"), choice, strict=True))

    def check_calibration(self) -> None:
        self._refuse_beyond_memory("CoCurve", self.calibration())

    def peak(self) -> dict[str, float]:
        """Of the stage that needs most, once all settings are filled in."""
        settings, runtime = self.settings, self.settings.runtime
        stages = [self.calibration()] if settings.uses_cocurve and not self.outset else []
        if settings.tokens:
            stages.append(self.training(settings.micro_batch, runtime.recompute, runtime.frugal))
        return max(stages, key=lambda stage: sum(stage.values()))

    @property
    def is_tight(self) -> bool:
        return sum(self.peak().values()) > _HEADROOM * self.machine.memory

    def recomputed(self, micro_batch: int, recompute: Recompute, frugal: bool) -> float:
        """The share of the blocks, from the first on, whose activations are made again in the backward pass."""
        if recompute != "as-needed":
            return float(recompute)
        depth, room = len(self.student.layers), _HEADROOM * self.machine.memory
        fits = bisect_left(
            range(depth),
            True,
            key=lambda count: sum(self._training(micro_batch, count / depth, frugal).values()) <= room,
        )
        return fits / depth

    def training(self, micro_batch: int, recompute: Recompute, frugal: bool) -> dict[str, float]:
        """Bytes by use."""
        return self._training(micro_batch, self.recomputed(micro_batch, recompute, frugal), frugal)

    def _training(self, micro_batch: int, recomputed: float, frugal: bool) -> dict[str, float]:
        settings, student, width, tp = self.settings, self.student, self._width, self.settings.tp
        kind = self.machine.kind
        weights = (
            self._student_parameters
            + self.teacher.parameters
            - student.tower_parameters
            - self.teacher.tower_parameters
        )
        sharded = self._data_ranks > 1
        block = max(model.matrix_parameters(layer) for model in (student, self.teacher) for layer in model.layers) / tp
        table = student.vocabulary * student.hidden_size / tp
        tables = (student.embedding_parameters + self.teacher.embedding_parameters) / tp
        kept = self._ds.get("zero_optimization.stage3_max_reuse_distance", 0 if frugal else weights)
        gathered = width * min(weights / tp, tables + 3 * block + kept) * (sharded or self._offloads("param"))
        gathered += width * tables * sharded  # a table arrives in a buffer of its own
        # A gradient is whole until it is reduced, and then has a float32 copy.
        gradients = (width + 8 * sharded) * block + (3 * width + 4) * table * (not settings.train.freeze_embeddings)
        tokens = micro_batch * settings.seq_len
        logits = min(CHUNK_LOGITS[kind], tokens * student.vocabulary / tp)
        # A heap keeps holes where gathers were, and where the optimizer's step had its copies.
        holes = (gathered / 4 + width * self._student_parameters / self.machine.ranks) * (kind == "cpu")
        passing = {
            "gathered weights": gathered,
            "gradients in passing": gradients,
            "activations": self._activations(tokens, round(recomputed * len(student.layers))),
            "loss": (2 * width + 16) * logits,
            "vision tower": self._tower_bytes,
        }
        return {
            "process": _PROCESS_BYTES[kind],
            "weights": width * weights / self.machine.ranks * (not self._offloads("param")),
            "optimizer": self.optimizer_bytes * (not self._offloads("optimizer")),
            **passing,
            "allocator's slack": (_SLACK[kind] * sum(passing.values()) + holes) * (kind == "cuda" or not frugal),
        }

    def calibration(self) -> dict[str, float]:
        """CoCurve holds the embeddings, one sublayer, its Gram matrices, and the rank's tokens of the refit."""
        settings, student, width, tp = self.settings, self.student, self._width, self.settings.tp
        widest = max(max(layer.ffn, layer.heads * student.head_dim) for layer in student.layers)
        busy = min(self._data_ranks, max(1, settings.cocurve.batch_tokens // settings.seq_len))
        tokens = settings.cocurve.refit_tokens / busy
        passing = {
            "weights": 2 * width * student.embedding_parameters
            + (5 * width + 16 / busy) * 3 * student.hidden_size * widest / tp,
            "Gram matrices": 4 * 6 * widest**2,
            "activations": width * tokens * (3 * student.hidden_size + 2 * widest / tp),
            "loss": (2 * width + 16) * CHUNK_LOGITS[self.machine.kind],
            "vision tower": self._tower_bytes
            + 4 * settings.images.prune_tower * sum(each**2 for each in student.vision_ffn),
        }
        kind = self.machine.kind
        return {"process": _PROCESS_BYTES[kind]} | passing | {"allocator's slack": _SLACK[kind] * sum(passing.values())}

    @property
    def optimizer_bytes(self) -> float:
        """Float32 masters, gradients and two moments."""
        frozen = self.student.frozen_parameters(self.settings.train.freeze_embeddings)
        return 16 * (self._student_parameters - frozen) / self.machine.ranks

    @property
    def offloaded_bytes(self) -> float:
        return self.optimizer_bytes * self._offloads("optimizer")

    @property
    def _tower_bytes(self) -> float:
        """A whole one a rank, as much again at work, and another where the student's is not the teacher's."""
        differ = self.settings.images.prune_tower or bool(self.settings.teacher)
        return (2 + differ) * self._width * self.student.tower_parameters * bool(self.student.vision_ffn)

    def _activations(self, tokens: int, recomputed: int) -> float:
        settings, student, width, tp = self.settings, self.student, self._width, self.settings.tp
        stream = student.hidden_size / (tp if settings.runtime.sequence_parallel else 1)
        plain_products = uses_matmul_attention(student.text, self.machine.kind, width, settings.seq_len)
        kept = 1 - self._already_cut

        def saved(layer: LayerShape) -> float:
            if self._is_compiled:
                inner = (
                    3 * layer.ffn + ((2 + settings.uses_gates) * layer.heads + 2 * layer.kv_heads) * student.head_dim
                )
                return tokens * width * (kept * inner + 4 * student.hidden_size)
            inner = (4 + settings.uses_gates) * layer.ffn + (3 + settings.uses_gates) * layer.heads * student.head_dim
            inner += 2 * layer.kv_heads * student.head_dim + plain_products * layer.heads * settings.seq_len
            return tokens * (width * (kept * inner / tp + 2 * student.hidden_size) + 2 * (4 + width) * stream)

        layers = [saved(layer) for layer in student.layers]
        again = max(layers[:recomputed], default=0) + tokens * width * stream * recomputed
        return max(layers) + again + sum(layers[recomputed:])

    def _refuse_beyond_memory(self, stage: str, uses: dict[str, float], advice: str = "") -> None:
        if (needed := sum(uses.values())) > self.machine.memory:
            use = max(uses, key=uses.__getitem__)
            raise DoesNotFit(
                f"{stage} needs about {gibibytes(needed)} a rank ({use}: {gibibytes(uses[use])}), and a rank has "
                f"{gibibytes(self.machine.memory)}.",
                advice,
            )

    def _offloads(self, what: str) -> bool:
        return self.machine.kind == "cuda" and self._ds.get(f"zero_optimization.offload_{what}.device") == "cpu"

    @cached_property
    def _is_compiled(self) -> bool:
        """On a GPU, and even in a stage with a tenth of the tokens and ten shapes to compile."""
        settings, machine = self.settings, self.machine
        flops = 6 * settings.tokens / machine.ranks * (1 - settings.sparsity) * self.student.block_parameters / 100
        usual = machine.kind == "cuda" and settings.tp == 1
        return usual and repays_compiling(flops, torch.device("cuda"), settings.runtime.compile)

    @cached_property
    def _ds(self) -> dict[str, Any]:
        return ds_values(self.settings, self.machine.kind)

    @property
    def _already_cut(self) -> float:
        if self.is_present:
            return 0
        sliced = self.outset and self.outset.is_sliced
        return self.settings.sparsity if sliced else self.settings.sparsity_before_training

    @cached_property
    def _student_parameters(self) -> float:
        return self.student.parameters_at(self._already_cut)

    @property
    def _data_ranks(self) -> int:
        return self.machine.ranks // self.settings.tp

    @property
    def _width(self) -> int:
        return 2 if self.settings.dtype == "bfloat16" else 4
