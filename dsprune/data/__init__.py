"""From a user's files to batches of tokens. Nothing here knows of ranks."""

from dsprune.data.corpus import Corpus, prepare
from dsprune.data.inspection import inspect
from dsprune.data.own_text import own_text_parts, write_own_text
from dsprune.data.packing import pack
from dsprune.data.sources import check_sources
from dsprune.data.stream import Batch, Stream

__all__ = [
    "Batch",
    "Corpus",
    "Stream",
    "check_sources",
    "inspect",
    "own_text_parts",
    "pack",
    "prepare",
    "write_own_text",
]
