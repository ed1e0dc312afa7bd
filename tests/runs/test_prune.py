"""Whole runs in this process."""

import json
import shutil
import weakref
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import dsprune
from dsprune.cli import main
from dsprune.data import Corpus
from dsprune.distill.checkpoint import Checkpoint
from dsprune.distill.trainer import Trainer
from dsprune.models.folder import open_model
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from dsprune.units.selector import select
from dsprune.units.slicing import slice_model
from tests import tiny
from tests.launch import STRICT
from tests.runs.reading import block_weights, held_out_kl, load, scalars, snapshot, text_of

SHORT = {"method": "digs", "sparsity": 0.4, "tokens": 24 * 256, "seq_len": 64, "batch_tokens": 256}


@pytest.fixture(scope="module")
def command(trained, text):
    words = f"prune {trained} --method digs --sparsity 0.6 --tokens 50k --seq-len 64 --batch-tokens 512"
    words += f" --data {text} --dtype bfloat16"
    return [*words.split(), "--milestones", "0.3", "0.45", "--checkpoint-every", "20", "--set", "align=4", "--out"]


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    main([*command, str(folder)])
    return folder


def test_the_model_and_its_milestones_have_the_sizes_asked_for(run, trained):
    dense = block_weights(load(trained))
    for folder, sparsity in ("model", 0.6), ("milestones/30", 0.3), ("milestones/45", 0.45):
        model = load(run / folder)
        assert 1 - block_weights(model) / dense == pytest.approx(sparsity, abs=0.005)
        assert all(shape["ffn"] % 4 == 0 for shape in model.config.layer_shapes)


def test_the_summary_is_true(run, trained):
    summary, model = json.loads((run / "summary.json").read_text()), load(run / "model")
    assert summary["parameters"] == model.num_parameters()
    assert summary["sparsity"] == pytest.approx(1 - block_weights(model) / block_weights(load(trained)))
    assert summary["kl"] == pytest.approx(held_out_kl(model, trained, run), rel=0.05, abs=1e-3)
    assert 50_000 - 512 < summary["tokens"] <= 50_000
    assert summary["gate_sparsity_at_cut"] == pytest.approx(0.6, abs=0.08)
    assert summary["trainable_parameters"] == load(trained).num_parameters(exclude_embeddings=True)
    assert torch.equal(model.lm_head.weight, load(trained).lm_head.weight) == summary["embeddings_frozen"]
    wanted = "train/loss train/grad_norm train/tokens_per_second gates/sparsity gates/lambda gates/c_g gates/undecided"
    assert scalars(run).keys() >= set(wanted.split())


def test_gates_choose_better_than_chance_and_recovery_helps(run, trained):
    summary, source = json.loads((run / "summary.json").read_text()), open_model(str(trained))
    units, goal = Units(source.architecture), Goal.per_layer(source.architecture, 0.6, 4)
    torch.manual_seed(0)
    masks = [select(units, units.cost * torch.rand(units.count), goal) for _ in range(3)]
    chance = [held_out_kl(slice_model(source, m).load(torch.float32, torch.device("cpu")), trained, run) for m in masks]
    assert summary["kl"] < 0.8 * summary["kl_after_cut"]
    assert summary["kl_after_cut"] < 0.5 * min(chance)


def test_checkpoints_hold_no_pickles_and_name_the_original_units(run, trained):
    folders = sorted((run / "checkpoints").iterdir())
    assert [folder.name.split("-", 2)[2:] for folder in folders] == [["milestone"]] * 2 + [
        ["prune-end"],
        [],
        [],
        ["recover-end"],
    ]
    assert {path.suffix for path in (run / "checkpoints").glob("*/*")} == {".json", ".safetensors", ".jinja"}
    final, dense = Checkpoint.open(folders[-1]).student, open_model(str(trained))
    mask = torch.zeros(Units(dense.architecture).count, dtype=torch.bool).index_fill(0, final.unit_ids, True)
    origin = slice_model(dense, mask)
    assert origin.architecture.layers == final.model.architecture.layers
    rows = [
        torch.cat([w[name] for name in w if "up_proj.weight" in name]) for w in (origin.weights, final.model.weights)
    ]
    assert torch.cosine_similarity(*rows).mean() > 0.7


def test_the_same_command_again_changes_nothing(run, command, capsys):
    before = snapshot(run)
    main([*command, str(run), "--micro-batch", "1"])
    assert "trust_remote_code=True" in capsys.readouterr().out
    assert snapshot(run) == before


@pytest.mark.parametrize("change", [["--seed", "1"], ["--set", "train.lr=1e-5"], ["--tokens", "60k"]])
def test_other_settings_are_named_and_touch_nothing(run, command, change, capsys):
    before = snapshot(run)
    with pytest.raises(SystemExit, match="1"):
        main([*command, str(run), *change])
    assert (
        f"{' '.join(change).removeprefix('--set ').strip('-').replace('=', ' ').split()[0]} was"
        in capsys.readouterr().err
    )
    assert snapshot(run) == before


def test_a_dropped_setting_is_a_difference_too(run, command, capsys):
    with pytest.raises(SystemExit, match="1"):
        main([word for word in command if word not in ("--batch-tokens", "512")] + [str(run)])
    assert "batch_tokens was 512" in capsys.readouterr().err


def test_a_damaged_checkpoint_falls_back_and_ends_bit_identical(run, command, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("model", "summary.json"))
    for folder in sorted((copy / "checkpoints").iterdir())[3:]:
        with next(folder.glob("exp_avg-*")).open("r+b") as file:
            file.seek(-4, 2)
            file.write(b"oops")
    main([*command, str(copy)])
    assert "does not match its checksum" in capsys.readouterr().out
    torch.testing.assert_close(*(load_file(each / "model/model.safetensors") for each in (copy, run)), atol=0, rtol=0)


def test_the_saved_config_repeats_the_run_through_a_crash(run, tmp_path, monkeypatch):
    step, calls = Trainer.step, iter(range(1000))

    def crashing(*args):
        assert next(calls) != 45, "crash"
        return step(*args)

    monkeypatch.setattr(Trainer, "step", crashing)
    words = ["prune", "--config", str(run / "config.yaml"), "--out", str(tmp_path)]
    with pytest.raises(AssertionError, match="crash"):
        main(words)
    main(words)
    assert json.loads((tmp_path / "summary.json").read_text())["resumed_from_step"] >= 40
    for folder in "model", "milestones/45":
        torch.testing.assert_close(
            *(load_file(r / folder / "model.safetensors") for r in (tmp_path, run)), atol=0, rtol=0
        )


def test_eval_agrees_with_stock_transformers(run, trained, text, capsys):
    main(["eval", str(run), "--json", "--dtype", "float32"])
    result = json.loads(capsys.readouterr().out)
    assert result["kl"] == pytest.approx(held_out_kl(load(run / "model"), trained, run), rel=1e-3)
    assert result["pruned"]["parameters"] == load(run / "model").num_parameters()
    rows = Corpus(run / "data").held_out(64, 8192)
    for role, folder in ("dense", trained), ("pruned", run / "model"):
        loss = F.cross_entropy(load(folder)(rows.input_ids).logits.flatten(0, 1), rows.labels.flatten())
        assert result[role]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    main(["eval", str(trained), "--dense", str(trained), "--data", str(text), "--tokens", "1k"])
    assert "KL 0.000, top-1 agreement 100.0%, on 768 tokens" in capsys.readouterr().out


def test_a_small_fixed_norm_stalls_and_says_why(trained, text, tmp_path, capsys):
    summary = dsprune.prune(trained, data=text, out=tmp_path, digs={"c_g": 1e-7, "gate_lr": 0.1}, **SHORT)
    assert summary["stalled"]
    assert "below the noise" in capsys.readouterr().out
    assert summary["sparsity"] == pytest.approx(0.4, abs=0.005)


def test_a_large_fixed_norm_cuts_as_soon_as_the_target_is_met(trained, text, tmp_path):
    summary = dsprune.prune(trained, data=text, out=tmp_path, digs={"c_g": 10, "prune_share": 0.9}, **SHORT)
    sparsities = list(scalars(tmp_path)["gates/sparsity"].values())
    assert sparsities[-2] < 0.4 <= sparsities[-1]
    assert not summary["stalled"]
    assert "undecided" in summary["warning"]


def test_gates_that_cannot_close_in_time_are_reported(trained, text, tmp_path):
    summary = dsprune.prune(trained, data=text, out=tmp_path, digs={"gate_lr": 1e-3}, milestones=0.01, **SHORT)
    assert "too few steps" in summary["warning"]
    assert block_weights(load(tmp_path / "milestones/1")) / block_weights(load(trained)) == pytest.approx(
        0.99, abs=0.005
    )


def test_the_dense_engine_is_freed_before_recovery(trained, text, tmp_path, monkeypatch):
    step, students = Trainer.step, weakref.WeakSet()

    def counting(trainer, *args):
        students.add(trainer.student)
        assert len(students) == 1
        return step(trainer, *args)

    monkeypatch.setattr(Trainer, "step", counting)
    dsprune.prune(trained, data=text, out=tmp_path, **SHORT)


@pytest.mark.parametrize(
    ("family", "template", "instruct"),
    [("llama", None, False), ("mistral", tiny.CHAT_TEMPLATE, True), ("qwen2", tiny.CHAT_TEMPLATE, False)],
)
def test_with_no_data_the_model_writes_its_own(family, template, instruct, tmp_path):
    folder = tiny.save(
        tiny.model(family, eos_token_id=[1, 3] if instruct else 1), tmp_path / "model", tiny.tokenizer(template)
    )
    summary = dsprune.prune(folder, out=tmp_path / "run", **SHORT)
    assert summary["kl_on_own_text"].keys() == {"prose", "code", "arithmetic", "languages", *["chat"] * instruct}
    assert dsprune.evaluate(tmp_path / "run", tokens=8192)["kl"] == pytest.approx(summary["kl"], rel=0.02)
    assert 1 - block_weights(load(tmp_path / "run/model")) / block_weights(load(folder)) == pytest.approx(
        0.4, abs=0.005
    )
    assert summary["tokens"] <= SHORT["tokens"]


def test_a_pruned_model_with_empty_sublayers_is_pruned_again(trained, text, tmp_path):
    first = dsprune.prune(trained, data=text, out=tmp_path / "first", **SHORT | {"sparsity": 0.9})
    assert any(not layer["heads"] for layer in first["layers"])
    second = dsprune.prune(tmp_path / "first/model", data=text, out=tmp_path / "second", **SHORT | {"sparsity": 0.25})
    sizes = [block_weights(load(tmp_path / name / "model")) for name in ("first", "second")]
    assert 1 - sizes[1] / sizes[0] == pytest.approx(second["sparsity"])


def test_data_that_runs_out_starts_a_counted_epoch(trained, tmp_path):
    (tmp_path / "little.txt").write_text("\n\n".join(tiny.sentences(25)))
    summary = dsprune.prune(trained, data=tmp_path / "little.txt", out=tmp_path / "run", own_text=0, **SHORT)
    assert summary["epochs"] == 24 * 4 / Corpus(tmp_path / "run/data").stream(64, 0).rows_per_epoch > 2


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_blocks_train_as_eager_ones_do(text, tmp_path, recompute):
    folder = tiny.save(tiny.model(num_hidden_layers=1), tmp_path / "model")
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": STRICT}))
    options = SHORT | {"data": text, "dtype": "float32", "ds_config": tmp_path / "ds.json"}
    torch._dynamo.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for policy in "never", "always":
        runtime = {"compile": policy, "recompute": recompute}
        dsprune.prune(folder, out=tmp_path / policy, runtime=runtime, **options)
    # The teacher's block, the gated one, the sliced one and the loss.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs == 4
    assert scalars(tmp_path / "always")["train/loss"] == pytest.approx(
        scalars(tmp_path / "never")["train/loss"], rel=5e-3, abs=1e-6
    )


def test_gates_reach_blocks_that_were_compiled_in_the_dense_steps(text, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    folder, options = tiny.save(tiny.model(num_hidden_layers=1), tmp_path / "model"), {"runtime.compile": "always"}
    torch._dynamo.reset()
    dsprune.prune(folder, data=text, out=tmp_path / "run", own_text=0, train={"dense_steps": 2}, **SHORT | options)
    assert max(scalars(tmp_path / "run")["gates/distill_grad_norm"].values()) > 0


@pytest.mark.parametrize("method", ["digs", "cocurve"])
def test_weights_that_are_not_finite_stop_the_run(text, tmp_path, method):
    model = tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(dsprune.UserError, match="not finite"):
        dsprune.prune(
            tiny.save(model, tmp_path / "model"), data=text, out=tmp_path / "run", **SHORT | {"method": method}
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "ds_config"), [("digs", "zero3.json"), ("cocurve", "zero3-offload.json")])
def test_on_cuda(trained, text, tmp_path, method, ds_config, request):
    options = {"ds_config": request.config.rootpath / "ds_configs" / ds_config, "runtime": {"compile": "always"}}
    summary = dsprune.prune(trained, data=text, out=tmp_path, **SHORT | options | {"method": method})
    result = dsprune.evaluate(tmp_path)
    assert result["device"] == "cuda"
    assert result["kl"] == pytest.approx(held_out_kl(load(tmp_path / "model"), trained, tmp_path), rel=0.1, abs=2e-3)
    assert summary["kl"] == pytest.approx(result["kl"], rel=0.1, abs=2e-3)


def test_a_weighted_mixture_with_files_in_place_trains_on_its_shares(trained, text, tmp_path):
    digits = [tiny.tokenizer()(str(number**9) * 4).input_ids for number in range(200)]
    pq.write_table(pa.table({"input_ids": digits}), tmp_path / "digits.parquet", row_group_size=50)
    main(f"data index {tmp_path}/digits.parquet --tokenizer {trained} --out {tmp_path}/index --workers 1".split())
    words = f"prune {trained} --method digs --sparsity 0.4 --tokens 6k --seq-len 64 --batch-tokens 256 --own-text 0"
    words += f" --out {tmp_path}/run --data {text} {tmp_path}/index --data-weights"
    with pytest.raises(SystemExit, match="1"):
        main([*words.split(), "3"])
    main([*words.split(), "3", "1"])
    rows = tiny.tokenizer().batch_decode(text_of(tmp_path / "run").read(range(92)).input_ids, skip_special_tokens=True)
    assert sum(row.isdigit() for row in rows) == 23
