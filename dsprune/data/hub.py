"""Data sets on the Hugging Face Hub. The datasets library says which files make each split; they are read by ranges."""

import os
import re
from posixpath import dirname
from types import ModuleType
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import OfflineModeIsEnabled, RepositoryNotFoundError

from dsprune.data import storage
from dsprune.data.folders import is_data
from dsprune.data.storage import File, Missing
from dsprune.errors import UserError, blaming

NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[^:/]+)(?=:))?(?::(?P<split>[^:/]*))?")
FORMATS = ("parquet", "json", "csv", "text", "arrow", "webdataset")
ANSWER_SECONDS = 5


def is_name(source: str) -> bool:
    """Whether this is `owner/name`, `owner/name:split` or `owner/name:config:split`, and no path."""
    named = NAME.fullmatch(source)
    return bool(named and not is_data(source) and not os.path.isdir(source.partition("/")[0]))  # noqa: PTH112


def files_by_split(source: str) -> dict[str, list[File]]:
    """At the revision that is current now, whatever is pushed later."""
    named = NAME.fullmatch(source)
    assert named
    builder = _builder(source, named["name"], named["config"])
    with blaming(f"cannot read the data set {source}"):
        locations = _cached(builder) if type(builder).__name__ == "Cache" else _published(source, builder)
        if split := named["split"]:
            if split not in locations:
                raise UserError(
                    f"{source}: there is no split {split!r}. The splits are {', '.join(locations)}, and a config is "
                    f"named as in {named['name']}:CONFIG:SPLIT"
                )
            locations = {split: locations[split]}
        folders = {dirname(location) for group in locations.values() for location in group}
        listed = {file.location: file for folder in folders for file in storage.listing(folder)}
        return {split: [listed[location] for location in group] for split, group in locations.items()}


def _library(purpose: str) -> ModuleType:
    try:
        import datasets
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the datasets library. Install it with `tools/setup.sh datasets` or `pip install datasets`"
        ) from error
    return datasets


def _builder(source: str, name: str, config: str | None) -> Any:
    """The library takes long to import and to give up, so a mistyped path is found out first."""
    missing, revision = f"{source}: no such file or folder", None
    try:
        revision = HfApi().dataset_info(name, expand=["sha"], timeout=ANSWER_SECONDS).sha
    except OfflineModeIsEnabled:
        pass
    except RepositoryNotFoundError as error:
        raise Missing(f"{missing}, and no data set of that name on the Hub that you may read") from error
    except Exception as error:  # each HTTP library has its own classes
        raise Missing(f"{missing}, and the Hub could not be asked for a data set of that name ({error})") from error
    try:
        datasets = _library(f"The data set {name}")
        with blaming(f"cannot read the data set {source}"):
            return datasets.load_dataset_builder(name, config, revision=revision)
    except UserError as error:
        if not revision:
            raise Missing(f"{missing}, and no data set of that name can be read offline. {error}") from error
        if "Config name is missing" in str(error):
            choices = ", ".join(datasets.get_dataset_config_names(name, revision)[:30])
            raise UserError(f"{name} has several configs: {choices}. Choose one, as in {name}:CONFIG:") from error
        raise


def _published(source: str, builder: Any) -> dict[str, list[str]]:
    if builder.name not in FORMATS:
        raise UserError(
            f"{source} is stored as {builder.name}, which dsprune does not read from the Hub. Load it with the "
            "datasets library, and give the folder that save_to_disk writes"
        )
    return {str(split): list(group) for split, group in builder.config.data_files.items()}


def _cached(builder: Any) -> dict[str, list[str]]:
    """Offline, the library falls back on what an earlier `load_dataset` has left."""
    builder.download_and_prepare()
    return {str(split): [it["filename"] for it in rows.cache_files] for split, rows in builder.as_dataset().items()}
