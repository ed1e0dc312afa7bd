"""Small sets of tensors, each in one safetensors file that states its format's version."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from dsprune.errors import UserError, blaming
from dsprune.files import atomic


def write(path: Path, tensors: Mapping[str, Tensor], version: int) -> None:
    with blaming(f"Cannot write {path}"), atomic(path) as partial:
        stored = {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
        # Not `save_file`, which ignores the umask.
        partial.write_bytes(save(stored, metadata={"format_version": str(version)}))


def read(path: Path, newest_version: int) -> dict[str, Tensor]:
    with blaming(f"Cannot read {path}. Remove it, and it is made again"), safe_open(path, "pt") as file:
        if int(file.metadata()["format_version"]) > newest_version:
            raise UserError(f"{path} was written by a newer dsprune. Upgrade to use it.")
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
