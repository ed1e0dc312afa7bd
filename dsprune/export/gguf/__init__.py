"""A GGUF file that stock llama.cpp runs."""

from dsprune.export.gguf.checking import check
from dsprune.export.gguf.serving import Served, served, takes_per_layer
from dsprune.export.gguf.targets import has_projector
from dsprune.export.gguf.writing import differences, write

__all__ = ["Served", "check", "differences", "has_projector", "served", "takes_per_layer", "write"]
