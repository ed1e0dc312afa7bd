"""What a file's name says about its contents, and what to say when they are something else."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from posixpath import splitext

import pyarrow as pa

from dsprune.errors import UserError

MAX_WHOLE_BYTES = 2**30  # of what is read in one piece: a JSON array, or a member of a tar
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".parquet": "parquet",
    ".npy": "npy",
    ".tar": "tar",
    ".bin": "megatron",
}
IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
KNOWN = ".txt, .md, .jsonl, .json or .tar (each also as .gz or .zst), .parquet, .npy, or .bin beside its .idx"


def format_of(name: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name gives."""
    stem, suffix = splitext(name.lower())
    if suffix == ".tgz":
        return "tar", "gzip"
    compression = COMPRESSIONS.get(suffix)
    found = FORMATS.get(splitext(stem)[1] if compression else suffix)
    return None if compression and found in ("parquet", "npy", "megatron") else found, compression


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{name}: not UTF-8 text, or cut off inside a character. Save it as UTF-8") from error
    except (OSError, EOFError, tarfile.TarError, pa.ArrowException) as error:
        raise UserError(f"{name}: the file is cut off, damaged or not what its name says ({error})") from error
