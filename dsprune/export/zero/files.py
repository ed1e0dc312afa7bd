"""Finding a ZeRO checkpoint's files, and telling from their names what cannot be read."""

import re
from pathlib import Path

from dsprune.errors import UserError, blaming

_LATEST, _MODEL_STATES = "latest", "*_model_states.pt"
_RANK = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_(model|optim)_states\.pt")
_SPLIT_MODELS = {
    r"(layer_\d+_)?expert_\d+_mp_rank|expp_rank_": "a mixture of experts",
    r"layer_\d+-model_": "pipeline parallelism",
    r".*mp_rank_(?!00_)\d+_": "model parallelism",
}


def holds(folder: Path) -> bool:
    if (folder / "adapter_model.safetensors").exists():  # a trainer leaves DeepSpeed's files beside it
        return False
    if any(folder.glob(_MODEL_STATES)) or _tags(folder):
        return True
    # Published models often keep that file after the folder that it names has been deleted.
    return (folder / _LATEST).is_file() and not any(folder.glob("model*.safetensors"))


def tag_folder(folder: Path) -> Path:
    """The folder with one step's files."""
    tag = folder if any(folder.glob(_MODEL_STATES)) else _chosen_tag(folder)
    for path in sorted(tag.glob("*_states.pt")):
        for pattern, cause in _SPLIT_MODELS.items():
            if re.match(pattern, path.name):
                raise split_model(path, cause)
    return tag


def split_model(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} was saved with {cause}. Only whole dense models under ZeRO are read: "
        "convert it with the code that trained it."
    )


def rank_files(tag: Path, kind: str) -> dict[int, Path]:
    """`kind` is model or optim."""
    files: dict[int, Path] = {}
    for path in sorted(tag.iterdir()):
        match = _RANK.fullmatch(path.name)
        if match and match[2] == kind and (other := files.setdefault(int(match[1]), path)) != path:
            raise UserError(f"{other} and {path.name} are from different runs. Remove the older run's files.")
    return files


def of_every_rank(tag: Path, kind: str, ranks: int) -> list[Path]:
    files = rank_files(tag, kind)
    if missing := [rank for rank in range(ranks) if rank not in files]:
        raise UserError(
            f"{tag} lacks zero_pp_rank_{missing[0]}_mp_rank_00_{kind}_states.pt: the files of {len(missing)} of its "
            f"{ranks} ranks are missing. Each machine may have saved its own ranks' to its own disk."
        )
    if len(files) > ranks:
        raise UserError(f"{files[max(files)]} is left from another run, since {files[0].name} is one of {ranks} ranks.")
    return [files[rank] for rank in range(ranks)]


def _chosen_tag(folder: Path) -> Path:
    if (latest := folder / _LATEST).is_file():
        with blaming(f"Cannot read {latest}"):
            name = latest.read_text("utf-8-sig").strip()
            if not any((folder / name).glob(_MODEL_STATES)):
                raise UserError(f"{latest} names {name[:80]!r}, and no such folder beside it has {_MODEL_STATES}.")
        return folder / name
    if len(tags := _tags(folder)) == 1:
        return tags[0]
    if tags:
        raise UserError(f"{folder} has no file '{_LATEST}'. Name one of its folders, such as {tags[-1]}.")
    raise UserError(f"{folder} is not a DeepSpeed checkpoint: it has no file '{_LATEST}' and no {_MODEL_STATES}.")


def _tags(folder: Path) -> list[Path]:
    return sorted({path.parent for path in folder.glob(f"*/{_MODEL_STATES}")})
