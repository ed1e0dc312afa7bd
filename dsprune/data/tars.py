"""WebDataset: neighbouring members of a tar whose names agree up to the first dot are one sample."""

import io
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from dsprune.data import formats
from dsprune.data.attachments import Image
from dsprune.data.lines import Blanks
from dsprune.errors import UserError

PICKLES = (".pth", ".pt", ".pkl", ".pickle", ".pyd")
# An index counts on the members that were read when it was made, so these cannot grow with the kinds of file.
KINDS, COMPRESSIONS = ("text", "jsonl", "json", "parquet", "npy"), (None, "gzip", "zstd")
EXTENSIONS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
MAX_EXTENSION_BYTES = 2**20
NAMES_KEPT = 2**18
END = bytes(2 * tarfile.BLOCKSIZE)


@dataclass
class Sample:
    name: str
    start: int  # the bytes from start to stop, with END after them, are a tar of this sample
    stop: int = 0
    members: dict[str, bytes] = field(default_factory=dict)  # by extension, of the kinds that can be read
    images: dict[str, Image] = field(default_factory=dict)  # by extension
    pickles: list[str] = field(default_factory=list)


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile reads an extended header whole, whatever size it claims."""
        if self.type in EXTENSIONS and self.size > MAX_EXTENSION_BYTES:
            raise tarfile.ReadError(f"a header of {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def samples(stream: io.BufferedIOBase, name: str, location: str = "") -> Iterator[Sample]:
    """`location` is that of the file, if its members can be read from there by their offsets."""
    pictured: dict[str, bool] = {}
    for sample in neighbours(stream, name, location):
        # Read apart, a caption would pass for text and its image would be lost.
        if sample.name in pictured and pictured[sample.name] != bool(sample.images):
            raise UserError(f"{sample.name}: its image and its text are not neighbours. Make the tar with --sort=name")
        if len(pictured) < NAMES_KEPT:
            pictured[sample.name] = bool(sample.images)
        yield sample


def neighbours(stream: io.BufferedIOBase, name: str, location: str) -> Iterator[Sample]:
    sample, held, blanks = None, 0, Blanks(name)
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            path = PurePosixPath(member.name)
            is_image = formats.is_image(path.name)
            kind, compression = formats.format_of(path.name)
            readable = is_image or (kind in KINDS and compression in COMPRESSIONS)
            if member.size:
                blanks.filled(member.size)
            else:
                blanks.blank()
            if not member.isfile() or path.name.startswith(".") or not (readable or path.suffix in PICKLES):
                continue
            key, _, extension = path.name.partition(".")
            if sample is None or sample.name != f"{name}/{path.parent / key}":
                if sample:
                    yield sample
                sample, held = Sample(f"{name}/{path.parent / key}", member.offset), 0
            sample.stop, held = archive.offset, held + member.size * readable
            if not readable:
                sample.pickles.append(extension)
            elif held > (limit := formats.MAX_WHOLE_BYTES):
                raise UserError(
                    f"{name}/{path}: the members of a sample are limited to {limit:,} bytes. Unpack the tar"
                )
            elif is_image:
                content = archive.extractfile(member).read()  # type: ignore[union-attr]
                place = "" if member.issparse() else location
                sample.images[extension] = Image(f"{name}/{path}", place, member.offset_data, content)
            else:
                sample.members[extension] = archive.extractfile(member).read()  # type: ignore[union-attr]
    if sample:
        yield sample
    while rest := stream.read(2**16):  # a compressed stream is checked at its end
        if rest.strip(b"\0"):
            raise UserError(f"{name}: there is more after the end of the tar. It is damaged, or several tars joined")
        blanks.blank(len(rest) // 256)
