"""`dsprune export` to Hugging Face folders, from every kind of source of our own."""

import json
import shutil
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsprune
from dsprune.cli import main
from dsprune.errors import UserError
from dsprune.export import hf
from tests import launch, tiny
from tests.runs.reading import block_weights, kl, load, rewind, scalars, text_of

IDS = torch.arange(10, 50)[None]
JOB = {"method": "digs", "sparsity": 0.5, "tokens": 60 * 256, "batch_tokens": 256, "seq_len": 64, "own_text": 0}


@pytest.fixture(scope="module")
def run(trained, text, tmp_path_factory):
    """Its dense model is gone by the time that it is exported."""
    folder = tmp_path_factory.mktemp("private")
    dense = shutil.copytree(trained, folder / "my [dense] model")
    more = {"dtype": "float32", "checkpoint_every": 10, "runtime.keep_checkpoints": 9, "train.validation_tokens": 512}
    dsprune.prune(dense, data=text, out=folder / "run", milestones=[0.2], **JOB, **more)
    shutil.rmtree(dense)
    return folder / "run"


def weights(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def checkpoint(run, label):
    return next(run.glob(f"checkpoints/*{label}"))


def sparsity(folder, trained):
    return 1 - block_weights(load(folder)) / block_weights(load(trained))


def test_a_run_is_exported_in_shards_with_a_card_that_names_no_path(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hf, "FILE_BYTES", 80_000)
    main(["export", str(run), "--out", str(out := tmp_path / "out")])
    assert "loaded by transformers" in capsys.readouterr().out
    assert len(list(out.glob("model-*.safetensors"))) > 1
    torch.testing.assert_close(load(out).state_dict(), load(run / "model").state_dict(), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.CHAT_TEMPLATE
    card, summary = (out / "README.md").read_text(), json.loads((run / "summary.json").read_text())
    assert f"KL {summary['kl']:.3f}" in card
    assert f"sparsity {summary['sparsity']:.2%}" in card
    assert r"# my \[dense\] model" in card
    assert "base_model" not in yaml.safe_load(card.split("---")[1])
    assert not any(b"private" in file.read_bytes() for file in out.iterdir() if file.is_file())
    assert "not been measured" in (run / "milestones/20/README.md").read_text()


def test_the_measured_quality_is_dropped_once_the_weights_change(run, tmp_path):
    tuned = shutil.copytree(run / "model", tmp_path / "tuned")
    save_file({name: 1.01 * each for name, each in weights(tuned).items()}, tuned / "model.safetensors")
    dsprune.export_model(tuned, tmp_path / "out")
    assert "KL" not in (tmp_path / "out/README.md").read_text()


def test_a_padded_export_is_stock_and_says_so(run, tmp_path):
    result = dsprune.export_model(run, tmp_path / "out", pad="stock")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(stock(IDS).logits, load(run / "model")(IDS).logits, atol=1e-4, rtol=0)
    assert result["parameters"] < result["stored_parameters"] == stock.num_parameters()
    assert "padding" in (tmp_path / "out/README.md").read_text()


def test_padding_for_vllm_gives_every_layer_heads_that_split(trained, tmp_path):
    (mask := tmp_path / "mask.json").write_text('{"format_version": 1, "remove": {"heads": {"0": [0, 1, 2, 3, 4, 5]}}}')
    assert "--pad vllm" in dsprune.export_model(trained, tmp_path / "plain", mask=mask)["notes"][0]
    dsprune.export_model(tmp_path / "plain", tmp_path / "out", pad="vllm", tp=4)
    assert [shape["heads"] for shape in load(tmp_path / "out").config.layer_shapes] == [4, 8, 8]
    torch.testing.assert_close(*(load(tmp_path / each)(IDS).logits for each in ("out", "plain")), atol=1e-4, rtol=0)


def test_a_run_comes_back_from_megatron_with_its_card(run, tmp_path):
    main(f"export {run} --format megatron --tp 4 --no-check --out {tmp_path}/megatron".split())
    main(f"export {tmp_path}/megatron --format hf --out {tmp_path}/back".split())
    for name in "model.safetensors", "README.md":
        assert (tmp_path / "back" / name).read_bytes() == (run / "model" / name).read_bytes()


def test_checkpoints_give_the_models_that_the_run_had(run, trained, tmp_path):
    dsprune.export_model(checkpoint(run, "recover-end"), tmp_path / "last")
    torch.testing.assert_close(weights(tmp_path / "last"), weights(run / "model"), atol=0, rtol=0)
    dsprune.export_model(checkpoint(run, "milestone"), tmp_path / "milestone", sparsity=0.2)
    torch.testing.assert_close(weights(tmp_path / "milestone"), weights(run / "milestones/20"), atol=0, rtol=0)
    dsprune.export_model(checkpoint(run, "prune-end"), tmp_path / "cut")
    reported = json.loads((run / "summary.json").read_text())["kl_after_cut"]
    rows = text_of(run).held_out(512).input_ids
    assert kl(load(tmp_path / "cut"), load(trained), rows) == pytest.approx(reported, rel=0.02)


def test_an_unfinished_run_is_cut_at_its_newest_intact_gates(run, trained, tmp_path):
    rewind(run, stopped := tmp_path / "run", 29)
    good = checkpoint(stopped, "20")
    for later in [path for path in stopped.glob("checkpoints/*") if path.name > good.name]:
        shutil.rmtree(later)
    damaged = shutil.copytree(good, good.with_name("step-000000029"))
    with (damaged / "weights-00000.safetensors").open("r+b") as file:
        file.seek(-8, 2)
        file.write(b"12345678")
    result = dsprune.export_model(stopped, tmp_path / "out")
    assert "step-000000029 is damaged" in result["notes"][0]
    assert 0.1 < scalars(run)["gates/sparsity"][21] == pytest.approx(sparsity(tmp_path / "out", trained), abs=0.006)
    with pytest.raises(UserError, match="is damaged"):
        dsprune.export_model(damaged, tmp_path / "other")


def test_a_runs_own_mask_gives_its_shapes(run, trained, tmp_path):
    launch.run(
        sys.executable, "tools/slice_by_mask.py", trained, "--mask", run / "mask.json", "--out", tmp_path / "out"
    )
    ours, theirs = weights(tmp_path / "out"), weights(run / "model")
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.cosine_similarity(ours[name], theirs[name]).min() > 0.5  # the same channels, trained a little since


def test_a_mask_equals_zeroing_by_hand(tmp_path):
    dense = tiny.save(model := tiny.model("qwen2"), tmp_path / "dense")
    remove = {"layers": [2], "heads": {"0": [0, 1, 5], "1": [3, 4, 5]}, "ffn_channels": {"1": [0, 7.0, "87"]}}
    (mask := tmp_path / "mask.json").write_text(json.dumps({"format_version": 1, "remove": remove}), "utf-16")
    result = dsprune.export_model(dense, tmp_path / "out", mask=mask)
    layers = model.model.layers
    for layer, heads in remove["heads"].items():
        layers[int(layer)].self_attn.o_proj.weight.data.view(48, 6, 8)[:, heads] = 0
    layers[1].mlp.down_proj.weight.data[:, [0, 7, 87]] = 0
    layers[2].mlp.down_proj.weight.data[:] = layers[2].self_attn.o_proj.weight.data[:] = 0
    sliced = load(tmp_path / "out")
    torch.testing.assert_close(sliced(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)
    assert [list(each.values()) for each in sliced.config.layer_shapes] == [[88, 4, 2], [85, 3, 1]]
    assert "1 of the removed heads" in result["notes"][0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format_version": 1, "remove": {"heads": {"0": [6]}}}', "heads.0 has 6, but the model has 6"),
        ('{"format_version": 1, "remove": {"heads": {"3": []}}}', "names layer 3"),
        ('{"format_version": 1, "remove": {"heads": {"0": [1], "0": [2]}}}', "appears twice"),
        ('{"format_version": 1, "remove": {"heads": {"0": [true, false]}}}', r"remove\.heads\.0\.0"),
        ('{"format_version": 1, "remove": {"head": {}}}', r"remove\.head: extra"),
        ('{"format_version": 1, "remove": {"layers": [0, 1, 2]}}', "every layer"),
        ('{"format_version": 2, "keep": {}}', "format version 2"),
        ("[1, 0, 1]", "JSON object"),
        ('{"format_version": 1, "remove": {"layers": [1.5]}}', "fractional part"),
        pytest.param(" " * 2**21, "more than any mask of this model needs", id="large"),
        pytest.param(json.dumps(dict.fromkeys(range(10_001))), "has 10,001 keys", id="many-keys"),
    ],
)
def test_a_bad_mask_is_refused(text, words, trained, tmp_path):
    (tmp_path / "mask.json").write_text(text)
    with pytest.raises(UserError, match=f"mask.json.*{words}"):
        dsprune.export_model(trained, tmp_path / "out", mask=tmp_path / "mask.json")
    assert [path.name for path in tmp_path.iterdir()] == ["mask.json"]


def test_bad_options_are_refused_and_nothing_is_overwritten(run, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    for out, options, words in [
        (tmp_path, {}, "exists"),
        (tmp_path / "mine.txt", {"format": "gguf"}, "exists"),
        (tmp_path / "a.gguf", {"pad": "stock"}, "--pad is for --format hf"),
        (tmp_path / "a", {"sparsity": 0.3}, "has gates"),
        (tmp_path / "a", {"like": "other"}, "--like is for"),
        (tmp_path / "a", {"dtype": "int8"}, "--dtype cannot be"),
        (tmp_path / "a", {"format": "megatron", "tp": 10**6}, "--tp cannot be 1,000,000"),
        (tmp_path / "a", {"pad": "vllm", "tp": 10**6}, "--tp cannot be 1,000,000"),
    ]:
        with pytest.raises(UserError, match=words):
            dsprune.export_model(run, out, **options)
    with pytest.raises(UserError, match=r"at most the run's own, 0\.5"):
        dsprune.export_model(checkpoint(run, "prune-end"), tmp_path / "a", sparsity=0.6)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.txt", "mine")]


@pytest.mark.parametrize("fault", ["weights", "config"])
def test_an_export_that_fails_its_check_does_not_appear(fault, run, tmp_path, monkeypatch):
    def spoilt(files, parts, write=hf.write_files):
        write(files, ((name, part + (fault == "weights" and name == "model.norm.weight")) for name, part in parts))
        config = json.loads((path := next(iter(files)).with_name("config.json")).read_text())
        path.write_text(json.dumps(config | {"rms_norm_eps": 0.1} if fault == "config" else config))

    monkeypatch.setattr(hf, "write_files", spoilt)
    with pytest.raises(UserError, match=r"model\.norm\.weight" if fault == "weights" else "logits differ"):
        dsprune.export_model(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_code_that_a_source_names_is_neither_run_nor_passed_on(run, tmp_path):
    source = shutil.copytree(run / "model", tmp_path / "source")
    (source / "modeling_sliced.py").write_text("raise SystemExit('it ran')")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "other.Model"}}))
    dsprune.export_model(source, tmp_path / "out", dtype="bfloat16")
    assert load(tmp_path / "out").dtype == torch.bfloat16
