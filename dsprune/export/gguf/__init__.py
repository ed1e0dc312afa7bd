"""A GGUF file that stock llama.cpp runs."""

from dsprune.export.gguf.serving import Served, served, takes_per_layer

__all__ = ["Served", "served", "takes_per_layer"]
