"""What a file's name says about its contents, and what to say when they are something else."""

import bz2
import io
import lzma
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from posixpath import splitext
from typing import Any

import pyarrow as pa

from dsprune.errors import UserError

MAX_WHOLE_BYTES = 2**30  # of what is read in one piece: a sample of a tar, or an array in a store
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
COMPRESSED_TARS = {".tgz": "gzip", ".tbz2": "bz2", ".txz": "xz"}
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".npy": "npy",
    ".tar": "tar",
    ".bin": "megatron",
}
IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
KNOWN = (
    ".txt, .md, .jsonl, .json, .csv, .tsv or .tar (each also as .gz, .zst, .bz2 or .xz), .parquet, .npy, "
    "or .bin beside its .idx"
)


def format_of(name: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name gives."""
    stem, suffix = splitext(name.lower())
    if suffix in COMPRESSED_TARS:
        return "tar", COMPRESSED_TARS[suffix]
    compression = COMPRESSIONS.get(suffix)
    found = FORMATS.get(splitext(stem)[1] if compression else suffix)
    return None if compression and found in ("parquet", "npy", "megatron") else found, compression


def decompressed(content: Any, compression: str | None) -> io.BufferedReader:
    # Arrow's decompressors report a cut-off stream, where zstandard's reader ends quietly. It has none for xz.
    opener = {"bz2": bz2.BZ2File, "xz": lzma.LZMAFile}.get(compression or "")
    return io.BufferedReader(opener(content) if opener else pa.input_stream(content, compression), 2**16)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{name}: not UTF-8 text, or cut off inside a character. Save it as UTF-8") from error
    except MemoryError as error:
        raise UserError(f"{name}: a part of the file does not fit in memory. Split its records") from error
    except (OSError, EOFError, lzma.LZMAError, tarfile.TarError, pa.ArrowException) as error:
        raise UserError(f"{name}: the file is cut off, damaged or not what its name says ({error})") from error
