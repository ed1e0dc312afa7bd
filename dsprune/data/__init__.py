"""From a user's files to batches of tokens. Nothing here knows of ranks."""

from dsprune.data.corpus import Corpus, prepare
from dsprune.data.inspection import inspect
from dsprune.data.mixture import Mixture
from dsprune.data.own_text import OwnText
from dsprune.data.packing import pack
from dsprune.data.sources import check_sources
from dsprune.data.stream import Batch, Stream

__all__ = [
    "Batch",
    "Corpus",
    "Mixture",
    "OwnText",
    "Stream",
    "check_sources",
    "inspect",
    "pack",
    "prepare",
]
