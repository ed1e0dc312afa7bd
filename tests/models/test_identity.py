"""A model is known by its content."""

import shutil

import pytest
import torch

from dsprune.models.folder import open_model
from dsprune.models.identity import changed_parts, config_changes, fingerprint, matches
from dsprune.models.tower import Tower
from dsprune.report.history import History
from tests import tiny, tiny_vision
from tests.models.folders import CPU, edit_json, edit_tensors, read_json


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tiny.model(), tmp_path / "source", tiny.tokenizer(tiny.CHAT_TEMPLATE))


def change_last_entry(folder, ending):
    def change(stored):
        next(each for name, each in stored.items() if name.endswith(ending)).view(-1)[-1] += 1
        return stored

    edit_tensors(folder, change)


CHANGES = {
    "weights": lambda folder: change_last_entry(folder, "embed_tokens.weight"),
    "config": lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-3),
    "tokenizer": lambda folder: tiny.tokenizer(tiny.CHAT_TEMPLATE, adds_bos=True).save_pretrained(folder),
    "chat template": lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_anywhere_is_named(folder, part):
    before = fingerprint(open_model(str(folder)))
    CHANGES[part](folder)
    assert changed_parts(open_model(str(folder)), before) == [part]


def test_another_place_spelling_or_sharding_is_the_same_model(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors", "*.jinja"))
    tiny.model().save_pretrained(other, max_shard_size="100KB")
    edit_json(other / "config.json", ["rope_parameters", "head_dim"], rope_theta=10000, transformers_version="4.40.0")
    edit_json(other / "tokenizer_config.json", chat_template=tiny.CHAT_TEMPLATE)
    assert matches(open_model(str(other)), fingerprint(open_model(str(folder))))


def test_what_the_release_stored_is_recognised(released):
    record, dense = read_json(released / "finished" / "run.json"), released / "dense"
    result = open_model(str(released / "finished" / "model"))
    assert matches(open_model(str(dense)), record["fingerprints"]["model"])
    assert not matches(result, record["fingerprints"]["model"])
    assert History.read(result.folder, result).method == "cocurve+digs"
    assert config_changes(open_model(str(dense)).architecture, record["dense_config"]) == []
    edit_json(dense / "config.json", ["rope_parameters"], rope_theta=5e5)
    changes = config_changes(open_model(str(dense)).architecture, record["dense_config"])
    assert changes == ["rope_theta was 10000 and is now 500000"]


def test_towers_that_differ_in_one_weight_do_not_share_features(tmp_path):
    folder = tiny_vision.save("idefics3", tmp_path)
    before = Tower(open_model(str(folder)), torch.float32, CPU).key
    change_last_entry(folder, "patch_embedding.weight")
    after = Tower(open_model(str(folder)), torch.float32, CPU).key
    assert after[0] != before[0]
    assert after[1] == before[1]
