"""`plan`, and `prune --dry-run`."""

import json
import shutil
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

import dsprune
from dsprune import files
from dsprune.cli import main
from tests import ranks
from tests.runs.prune_each import prune_each

LARGE = {"sparsity": 0.33, "tokens": "100B", "method": "digs"}
SMALL = {"sparsity": 0.4, "tokens": 24 * 256, "seq_len": 64, "batch_tokens": 256, "dtype": "float32"}


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    """A config, and no weights."""
    folder = tmp_path_factory.mktemp("70b")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes).save_pretrained(folder)
    return folder


def test_the_plan_follows_the_textbook_sums(llama_70b):
    given = LARGE | {"runtime.recompute": False, "digs.prune_share": 0.85}
    result, count = dsprune.plan(llama_70b, ranks=512, tp=8, **given), 70_553_706_496
    assert result["dense_parameters"] == count
    assert result["memory_bytes"]["weights"] == pytest.approx(2 * 2 * count / 512)
    assert result["memory_bytes"]["optimizer"] == pytest.approx(16 * count / 512)
    assert result["checkpoint_bytes"] == 12 * count
    # Two operations a weight and token for the teacher and six for the student, which shrinks near the end.
    assert result["device_hours"] == pytest.approx(8 * count * 1e11 / (0.4 * 989e12 * 3600), rel=0.05)


def test_the_layout_found_fits_and_half_of_it_does_not(llama_70b, request):
    result = dsprune.plan(llama_70b, **LARGE)
    assert sum(result["memory_bytes"].values()) < result["available_bytes"]
    with pytest.raises(dsprune.UserError, match=r"No layout of \d+ ranks fits\. Training needs"):
        dsprune.plan(llama_70b, ranks=result["ranks"] // 2, **LARGE)
    offload = request.config.rootpath / "ds_configs/zero3-offload.json"
    assert dsprune.plan(llama_70b, ds_config=offload, **LARGE)["ranks"] < result["ranks"]


def test_the_batch_is_the_same_on_any_number_of_ranks(llama_70b):
    plans = [dsprune.plan(llama_70b, ranks=ranks, **LARGE) for ranks in (40, 512, 4096)]
    assert {plan["settings"]["batch_tokens"] for plan in plans} == {2**20}
    assert plans[-1]["settings"]["tp"] == 4096 // 512


def test_idle_ranks_cost_hours_and_a_model_beyond_one_device_writes_no_text(llama_70b):
    busy, half_idle = (dsprune.plan(llama_70b, ranks=ranks, tp=4, **LARGE) for ranks in (2048, 4096))
    assert half_idle["hours"] == pytest.approx(busy["hours"])
    assert busy["settings"]["own_text"] == 0


def test_the_published_recipe_is_valid(llama_70b, request, capsys):
    recipe = request.config.rootpath / "examples/published-run.yaml"
    main(["plan", str(llama_70b), "--config", str(recipe), "--data", "shards", "--json"])
    settings = json.loads(capsys.readouterr().out)["settings"]
    assert settings["digs.prune_share"] * settings["tokens"] == pytest.approx(114e9, rel=1e-3)


def test_the_plan_is_what_prune_then_does(trained, text, tmp_path, capsys):
    words = f"{trained} --method digs --sparsity 0.4 --tokens 6k --seq-len 64 --batch-tokens 256 --data {text}".split()
    main(["plan", *words, "--device", "here", "--json"])
    planned = json.loads(capsys.readouterr().out)
    main(["prune", *words, "--out", str(tmp_path)])
    assert planned["layout"].replace("here", "cpu").partition(",")[2] in capsys.readouterr().out
    stored = sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*-prune-end/*-00000.safetensors"))
    assert planned["checkpoint_bytes"] == pytest.approx(stored, rel=0.03)
    assert files.size(tmp_path / "checkpoints") < planned["disk_bytes"]


def test_a_disk_that_is_too_small_is_refused_at_once(trained, text, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    with pytest.raises(dsprune.UserError, match="the disk of --out"):
        dsprune.prune(trained, data=text, out=tmp_path / "run", **SMALL)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "work"),
    [
        ({"method": "cocurve+digs"}, {"a small round of CoCurve", "the cut", "a save", "the export"}),
        ({"data": None, "tokens": 0}, {"a small round of CoCurve", "the export"}),
    ],
)
def test_a_dry_run_does_each_kind_of_work_and_begins_nothing(trained, text, tmp_path, changes, work):
    job = SMALL | {"data": text, "out": tmp_path} | changes
    result = dsprune.prune(trained, dry_run=True, **job)
    assert result["seconds"].keys() >= work
    assert {path.name for path in tmp_path.iterdir()} <= {"run.json", "data", ".dsprune.lock"}
    if job["tokens"]:
        assert 0 < result["tokens_per_hour"] < 3600 * max(result["tokens_per_second"].values())
        prepared = (tmp_path / "data/corpus.json").stat().st_mtime_ns
        with pytest.raises(dsprune.UserError, match="not a multiple"):
            dsprune.prune(trained, **job | {"batch_tokens": 100})
        assert (tmp_path / "data/corpus.json").stat().st_mtime_ns == prepared
        assert dsprune.prune(trained, **job | {"method": "digs"})["resumed_from_step"] is None


def test_a_dry_run_on_two_ranks(trained, text, tmp_path):
    job = SMALL | {"model": trained, "data": text, "out": tmp_path / "run", "tp": 2, "dry_run": True}
    ranks.run(2, tmp_path / "log", prune_each, [job])
    assert "a resume" in (tmp_path / "log").read_text()
