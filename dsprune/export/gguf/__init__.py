"""A GGUF file that stock llama.cpp runs."""

from dsprune.export.gguf.checking import check
from dsprune.export.gguf.serving import Served, served, takes_per_layer
from dsprune.export.gguf.writing import write

__all__ = ["Served", "check", "served", "takes_per_layer", "write"]
