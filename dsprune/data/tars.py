"""WebDataset: neighbouring members of a tar whose names agree up to the first dot are one sample."""

import io
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from dsprune.data import formats
from dsprune.errors import UserError

PICKLES = (".pth", ".pt", ".pkl", ".pickle", ".pyd")
END = bytes(2 * tarfile.BLOCKSIZE)


@dataclass
class Sample:
    name: str
    start: int  # the bytes from start to stop, with END after them, are a tar of this sample
    stop: int = 0
    members: dict[str, bytes] = field(default_factory=dict)  # by extension, of the kinds that can be read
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


def samples(stream: io.BufferedIOBase, name: str) -> Iterator[Sample]:
    sample = None
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            path = PurePosixPath(member.name)
            readable = formats.format_of(path.name)[0] not in (None, "tar", "megatron")
            if not member.isfile() or path.name.startswith(".") or not (readable or path.suffix in PICKLES):
                continue
            key, _, extension = path.name.partition(".")
            if sample is None or sample.name != f"{name}/{path.parent / key}":
                if sample:
                    yield sample
                sample = Sample(f"{name}/{path.parent / key}", member.offset)
            sample.stop = archive.offset
            if not readable:
                sample.pickles.append(extension)
            elif member.size > (limit := formats.MAX_WHOLE_BYTES):
                raise UserError(f"{name}/{path}: a member is limited to {limit:,} bytes. Unpack the tar")
            else:
                sample.members[extension] = archive.extractfile(member).read()  # type: ignore[union-attr]
    if sample:
        yield sample
    while rest := stream.read(2**16):  # a compressed stream is checked at its end
        if rest.strip(b"\0"):
            raise UserError(f"{name}: there is more after the end of the tar. It is damaged, or several tars joined")
