"""megatron-core's distributed checkpoints, written and read without importing it."""

from dsprune.export.megatron.checking import check
from dsprune.export.megatron.reading import holds, read
from dsprune.export.megatron.shapes import served
from dsprune.export.megatron.writing import write

__all__ = ["check", "holds", "read", "served", "write"]
