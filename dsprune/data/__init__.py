"""From a user's files to batches of tokens. Nothing here knows of ranks."""

from dsprune.data.background import Prefetcher
from dsprune.data.corpus import Corpus
from dsprune.data.imaging import Imaging
from dsprune.data.indexing import index
from dsprune.data.inspection import inspect
from dsprune.data.mixture import Mixture
from dsprune.data.own_text import OwnText
from dsprune.data.packing import pack
from dsprune.data.pictures import Picture
from dsprune.data.preparing import prepare
from dsprune.data.sources import absolute, check_sources
from dsprune.data.stream import Batch, Stream

__all__ = [
    "Batch",
    "Corpus",
    "Imaging",
    "Mixture",
    "OwnText",
    "Picture",
    "Prefetcher",
    "Stream",
    "absolute",
    "check_sources",
    "index",
    "inspect",
    "pack",
    "prepare",
]
