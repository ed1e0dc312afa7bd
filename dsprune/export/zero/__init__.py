"""Reading a DeepSpeed ZeRO checkpoint that was trained elsewhere, without importing DeepSpeed."""

from dsprune.export.zero.files import holds
from dsprune.export.zero.model import read

__all__ = ["holds", "read"]
