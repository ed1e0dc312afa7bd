"""Named tensors in safetensors files, read and written one at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dsprune.errors import UserError, blaming

FILE_BYTES = 2**30  # a writer holds two files in memory
MOMENTS = ("exp_avg", "exp_avg_sq")  # Adam's state, named and shaped like the weights


class StoredTensors(Mapping[str, torch.Tensor]):
    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._files[name] = path
                        self.shapes[name] = torch.Size(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is missing, cut off or not a safetensors file ({error}).") from error

    def __getitem__(self, name: str) -> torch.Tensor:
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class ComputedTensors(Mapping[str, torch.Tensor]):
    """Tensors that are made when asked for."""

    def __init__(self, names: Iterable[str], compute: Callable[[str], torch.Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._compute = compute

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._compute(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """Write `stem-00001.safetensors` and onward, and return the file that each name went to."""
    files: dict[str, str] = {}
    # A file is written while the next is filled. Ranks fill theirs together, and would otherwise write in turn.
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for number, group in enumerate(_file_sized_groups(tensors), 1):
            path = folder / f"{stem}-{number:05}.safetensors"
            files |= dict.fromkeys(group, path.name)
            writing.result()
            writing = writer.submit(_write_and_release, group, path)
        writing.result()
    return files


def _write_and_release(group: dict[str, torch.Tensor], path: Path) -> None:
    with blaming(f"Cannot write {path}"):
        save_file(group, path, metadata={"format": "pt"})
    group.clear()


def _file_sized_groups(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    group: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = tensor.contiguous().cpu()
        size += tensor.nbytes
    if group:
        yield group
