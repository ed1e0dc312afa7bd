"""Models by their Hub names, from a cache that is laid out by hand."""

import json

import peft
import pytest
import torch
from huggingface_hub import snapshot_download

from dsprune.errors import UserError
from dsprune.models.folder import open_model
from dsprune.models.hub import pinned
from dsprune.models.tokenizer import open_tokenizer
from tests import tiny
from tests.models.folders import IDS, edit_json, our_logits, stock_logits

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for seed, (commit, ref) in enumerate({OLD: "first", NEW: "main"}.items()):
        tiny.save(tiny.model(seed=seed), snapshot(tmp_path, "base", commit, ref))
    return tmp_path


def snapshot(cache, name, commit, ref):
    (cache / f"models--some--{name}" / "refs").mkdir(parents=True, exist_ok=True)
    (cache / f"models--some--{name}" / "refs" / ref).write_text(commit)
    return cache / f"models--some--{name}" / "snapshots" / commit


def test_a_cache_that_lacks_the_licence_is_read_offline(cache):
    folder = snapshot(cache, "base", NEW, "main")
    listed = {name: {"size": 1, "blob_id": OLD} for name in ["LICENSE", *(path.name for path in folder.iterdir())]}
    (folder.parents[1] / "trees").mkdir()
    (folder.parents[1] / "trees" / f"{NEW}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    with pytest.raises(FileNotFoundError, match="LICENSE"):
        snapshot_download("some/base")
    torch.testing.assert_close(our_logits("some/base"), stock_logits(folder))
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="in the cache"):
        open_model("some/base")


def test_a_pinned_revision_outlasts_a_new_commit(cache):
    with pinned(revisions := {}):
        expected = our_logits("some/base")
    assert revisions == {"some/base": NEW}
    moved = snapshot(cache, "base", OLD, "main")
    with pinned(revisions):
        torch.testing.assert_close(our_logits("some/base"), expected)
    torch.testing.assert_close(our_logits("some/base"), stock_logits(moved))


@torch.no_grad()
def test_an_adapter_on_the_hub_finds_its_base_at_its_revision(cache):
    tuned = peft.get_peft_model(tiny.model(seed=0), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(folder := snapshot(cache, "adapter", NEW, "main"))
    edit_json(folder / "adapter_config.json", base_model_name_or_path="some/base", revision="first")
    with pinned(revisions := {}):
        torch.testing.assert_close(our_logits("some/adapter"), tuned(IDS).logits)
    assert revisions == {"some/adapter": NEW, "some/base@first": OLD}
    assert open_tokenizer("some/adapter").encode("<s>") == [0]


def test_a_download_that_is_refused_does_not_leave_a_model_without_some_files(cache, monkeypatch):
    def busy(name, **options):
        if "local_files_only" in options:
            return snapshot_download(name, **options)
        raise OSError("429 Too Many Requests")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("dsprune.models.hub.snapshot_download", busy)
    with pytest.raises(UserError, match="429"):
        open_model("some/base")


@torch.no_grad()
def test_only_a_run_that_knew_the_base_finds_it_after_a_move(tmp_path):
    tiny.save(tiny.model(), tmp_path / "old/base")
    tuned = peft.get_peft_model(tiny.model(), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(folder := tmp_path / "old/adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tmp_path / "old/base"))
    with pinned(revisions := {}):
        open_model(str(folder))
    moved = str((tmp_path / "old").rename(tmp_path / "new") / "adapter")
    with pinned(revisions):
        torch.testing.assert_close(our_logits(moved), tuned(IDS).logits)
    with pytest.raises(UserError, match="cannot be found"):
        open_model(moved)
