"""Named tensors that stay on disk, read and written a run of rows at a time."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dsprune.errors import UserError, blaming

MOMENTS = ("exp_avg", "exp_avg_sq")  # Adam's state, named and shaped like the weights
RUN_ELEMENTS = 2**23
_HASHING_THREADS = 8
TYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Tensors(Mapping[str, Tensor]):
    """Tensors that are read or made when asked for. `rows(name, start, stop)` does only the work for those rows."""

    def __init__(
        self,
        shapes: Mapping[str, torch.Size],
        rows: Callable[[str, int, int], Tensor],
        made_from: Sequence["Tensors"] = (),
    ) -> None:
        """`made_from` stands in for these in the digest, if arithmetic may round them differently elsewhere."""
        self.shapes, self.rows, self.made_from = shapes, rows, made_from
        self._sources: Mapping[str, str] = {}

    @staticmethod
    def held(tensors: Mapping[str, Tensor]) -> "Tensors":
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        return Tensors(shapes, lambda name, start, stop: tensors[name][start:stop])

    def flat(self, name: str, start: int, stop: int) -> Tensor:
        """Elements of the flattened tensor."""
        width = max(self.shapes[name][1:].numel(), 1)
        first = start // width
        return self.rows(name, first, -(-stop // width)).flatten()[start - first * width : stop - first * width]

    def changed(self, changes: Mapping[str, Callable[[Tensor], Tensor]]) -> "Tensors":
        """Each change is given a run of a matrix's rows, or a whole vector."""

        def rows(name: str, start: int, stop: int) -> Tensor:
            if name not in changes:
                return self.rows(name, start, stop)
            if len(self.shapes[name]) == 1:
                return changes[name](self[name])[start:stop]
            return changes[name](self.rows(name, start, stop))

        return Tensors(self.shapes, rows)

    def renamed(self, rename: Callable[[str], str]) -> "Tensors":
        return self.aliased({rename(name): name for name in self.shapes})

    def aliased(self, sources: Mapping[str, str]) -> "Tensors":
        """Under the keys of `sources`, the tensors that its values name."""
        shapes = {name: self.shapes[source] for name, source in sources.items()}
        aliased = Tensors(shapes, lambda name, start, stop: self.rows(sources[name], start, stop))
        aliased._sources = sources
        return aliased

    def are_equal(self, one: str, other: str) -> bool:
        if self._sources.get(one, one) == self._sources.get(other, other):
            return True
        runs = zip(self.in_runs([one]), self.in_runs([other]), strict=True)
        return all(torch.equal(first, second.to(first.dtype)) for (_, first), (_, second) in runs)

    def only(self, names: Iterable[str]) -> "Tensors":
        return Tensors({name: self.shapes[name] for name in names}, self.rows)

    @cached_property
    def digest(self) -> str:
        """Of every name, shape, type and value."""
        if self.made_from:
            return hashlib.sha256("".join(each.digest for each in self.made_from).encode()).hexdigest()

        def of_one(name: str) -> bytes:
            digest = hashlib.sha256(f"{name} {tuple(self.shapes[name])} {self.rows(name, 0, 1).dtype}".encode())
            for _, part in self.in_runs([name]):
                digest.update(_bytes_of(part))
            return digest.digest()

        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            return hashlib.sha256(b"".join(threads.map(of_one, sorted(self.shapes)))).hexdigest()

    def in_runs(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The tensors in parts that take little memory."""
        for name in names:
            count, step = self.shapes[name][0], max(1, RUN_ELEMENTS // max(self.shapes[name][1:].numel(), 1))
            for start in range(0, count, step):
                yield name, self.rows(name, start, min(start + step, count))

    def __getitem__(self, name: str) -> Tensor:
        return self.rows(name, 0, self.shapes[name][0])

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def stored_tensors(paths: Iterable[Path], chosen: Mapping[str, Path] | None = None) -> Tensors:
    """`chosen` decides between copies of a tensor in several files."""
    files: dict[str, Path] = {}
    shapes = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if name not in files or (chosen or {}).get(name) == path:
                        files[name], shapes[name] = path, torch.Size(file.get_slice(name).get_shape())
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is missing, cut off or not a safetensors file ({error}).") from error
    return Tensors(shapes, lambda name, start, stop: mapped(files[name], name)[start:stop])


def mapped(path: Path, name: str) -> Tensor:
    """Only the parts that are then used are read."""
    with blaming(f"Cannot read {path}"), safe_open(path, "pt") as file:
        return file.get_tensor(name)


def write_files(contents: Mapping[Path, Mapping[str, Tensor]], parts: Iterable[tuple[str, Tensor]]) -> None:
    """Stream safetensors files, which the library can only write from memory.

    `contents` has each file's tensors on the meta device. They arrive in `parts`, whole or as consecutive runs.
    """
    with ExitStack() as stack:
        places, ends = {}, {}
        for path, tensors in contents.items():
            header, starts = _header(tensors)
            with blaming(f"Cannot write {path}"):
                path.write_bytes(header)
            file = stack.enter_context(path.open("r+b", buffering=0))
            for name, tensor in tensors.items():
                places[name], ends[name] = (file, tensor.dtype, starts[name]), starts[name] + tensor.nbytes
        for name, part in parts:
            file, dtype, offset = places[name]
            data = _bytes_of(part.to("cpu", dtype))
            places[name] = file, dtype, file.seek(offset) + len(data)
            with blaming(f"Cannot write {file.name}"):
                while data:
                    data = data[file.write(data) :]
    if wrong := [name for name in ends if places[name][2] != ends[name]]:
        raise ValueError(f"{wrong[0]} did not arrive in the size that was announced.")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """And where each tensor starts. The widest types come first, which aligns all."""
    entries, starts, end = {}, {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}
