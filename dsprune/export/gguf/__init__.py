"""A GGUF file that stock llama.cpp runs."""

from dsprune.export.gguf.checking import check
from dsprune.export.gguf.projector import has_projector
from dsprune.export.gguf.serving import Served, served, takes_per_layer
from dsprune.export.gguf.writing import write

__all__ = ["Served", "check", "has_projector", "served", "takes_per_layer", "write"]
