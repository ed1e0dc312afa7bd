import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import dsprune
from dsprune.cocurve import backward, rounds
from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.curvature import measure
from dsprune.cocurve.streaming import StreamedModel
from dsprune.data import Corpus
from dsprune.models.folder import open_model
from dsprune.parallel.world import join_world
from dsprune.units.layout import Units
from dsprune.units.mask_file import read_mask
from dsprune.units.slicing import slice_model
from tests import launch, tiny
from tests.runs.reading import block_weights, held_out_kl, kl, load, scalars, text_of
from tests.units.masks import random_mask

JOB = {"sparsity": 0.7, "seq_len": 64, "dtype": "float32", "milestones": [0.4], "cocurve.step": 0.25}


@pytest.fixture(scope="module")
def run(trained, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cocurve")
    dsprune.prune(trained, data=text, out=folder, **JOB)
    return folder


def weights(run):
    return load_file(run / "model/model.safetensors")


def test_without_edges_units_go_by_their_own_saliency(run, trained, text, tmp_path):
    job = JOB | {"sparsity": 0.25, "milestones": [], "cocurve.edges": False}
    dsprune.prune(trained, data=text, out=tmp_path, curvature=run, **job)
    units = Units(open_model(str(trained)).architecture)
    measured = next(each for each in map(load_file, run.glob("curvature/*")) if len(each["alone"]) == units.count)
    kept = read_mask(tmp_path / "mask.json", units.architecture).mask
    cut = [
        (own.channels, mask.channels) for own, mask in zip(*map(units.split, (measured["alone"], kept)), strict=True)
    ]
    assert sum((~mask).sum() for _, mask in cut) > 20
    assert all(own[~mask].max() <= own[mask].min() for own, mask in cut if mask.any() and not mask.all())


def test_a_model_beyond_the_device_reads_its_blocks_as_it_goes(trained):
    source, cpu, ids = open_model(str(trained)), torch.device("cpu"), torch.arange(20)[None]
    model = source.load_within(100_000, torch.float32, cpu)
    torch.testing.assert_close(model(ids).logits, load(trained)(ids).logits)
    assert [next(block.parameters()).is_meta for block in model.model.layers] == [False, True, True]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_streamed_model_equals_the_whole_one(family, run, tmp_path):
    dense = open_model(str(tiny.save(tiny.model(family), tmp_path)))
    source = slice_model(dense, random_mask(Units(dense.architecture), 0, [(0, "attention"), (1, "ffn")]))
    world = join_world()
    (part,) = Calibration.share(Corpus(run / "data").held_out(64, 192), world, 3).parts
    (head,) = StreamedModel(source, torch.float32, world.device, 64).heads([part])
    whole = source.load(torch.float32, world.device)
    whole.set_attn_implementation("eager")
    torch.testing.assert_close(head.capped(head.hidden @ head.weight.T), whole(part.input_ids).logits.flatten(0, 1))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_exported_refit_is_closer_to_the_dense_model_than_its_mask_alone(family, text, tmp_path):
    dense = tiny.save(tiny.model(family), tmp_path / "dense")
    job = {"sparsity": 0.15, "seq_len": 64, "own_text": 0, "dtype": "float32", "cocurve.refit_tokens": 2048}
    dsprune.prune(dense, data=text, out=tmp_path / "run", **job)
    dsprune.export_model(dense, tmp_path / "masked", mask=tmp_path / "run/mask.json", check=False)
    refitted, masked = (held_out_kl(load(tmp_path / each), dense, tmp_path / "run") for each in ("run/model", "masked"))
    assert refitted < 0.8 * masked


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_saliency_equals_the_mask_gradients_of_stock_transformers(family, run, tmp_path, monkeypatch):
    monkeypatch.setattr(backward, "spare_bytes", lambda _: 120_000)  # as on a GPU, some inputs wait in memory
    folder = tiny.save(tiny.model(family), tmp_path / "model")
    source, world = open_model(str(folder)), join_world()
    calibration = Calibration.share(Corpus(run / "data").held_out(64, 256), world, 4, seeds=range(4))
    alone, _ = measure(StreamedModel(source, torch.float32, world.device, 64), calibration, tmp_path / "spill")

    model, masks = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(world.device), []
    for layer in model.model.layers:
        for projection, count in (layer.self_attn.o_proj, 6), (layer.mlp.down_proj, 88):
            masks.append(torch.ones(4, 64, count, device=world.device, requires_grad=True))
            spread = masks[-1].repeat_interleave(projection.in_features // count, -1)
            projection.register_forward_pre_hook(lambda _, inputs, spread=spread: inputs[0] * spread)
    logits = model(calibration.parts[0].input_ids).logits.flatten(0, 1)
    labels = (logits.softmax(-1).cumsum(-1) < calibration.draws[0][:, None]).sum(-1)
    grads = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), masks)
    ours = [part.flatten() for layer in Units(source.architecture).split(alone) for part in layer[1:]]
    torch.testing.assert_close(ours, [grad.square().mean((0, 1)).cpu() / 2 for grad in grads], rtol=1e-3, atol=1e-9)


def test_the_sizes_and_the_summary_are_true_and_the_refit_helps(run, trained):
    summary, dense = json.loads((run / "summary.json").read_text()), block_weights(load(trained))
    for folder, sparsity in ("model", 0.7), ("milestones/40", 0.4):
        assert 1 - block_weights(load(run / folder)) / dense == pytest.approx(sparsity, abs=0.005)
    assert (summary["method"], summary["tokens"]) == ("cocurve", 0)
    assert summary["kl"] == pytest.approx(held_out_kl(load(run / "model"), trained, run), rel=1e-3)
    source = open_model(str(trained))
    mask = read_mask(run / "mask.json", source.architecture).mask
    unfitted = slice_model(source, mask).load(torch.float32, torch.device("cpu"))
    assert summary["kl"] < 0.7 * held_out_kl(unfitted, trained, run)


def test_the_report_on_other_kinds_of_text_and_on_longer_text_is_true(run, trained):
    summary, models = json.loads((run / "summary.json").read_text()), (load(run / "model"), load(trained))
    expected = {kind: kl(*models, rows.input_ids) for kind, rows in text_of(run).own_held_out().items()}
    assert summary["kl_on_own_text"] == pytest.approx(expected, rel=1e-3)
    assert len(expected) == 4
    longer = kl(*models, Corpus(run / "data").held_out(256, 4096).input_ids, (slice(None), slice(64, None)))
    assert summary["beyond_seq_len"] == {
        "kl": pytest.approx(longer, rel=1e-3),
        "first_position": 64,
        "last_position": 255,
    }


def test_refitting_the_inner_projections_helps(run, trained, text, tmp_path):
    linear = dsprune.prune(trained, data=text, out=tmp_path, **JOB | {"cocurve.refit_lr": 0})
    assert json.loads((run / "summary.json").read_text())["kl"] < 0.9 * linear["kl"]


def test_dead_and_duplicate_channels_and_too_little_text_are_survived(trained, text, tmp_path):
    model = load(trained)
    for layer in model.model.layers:
        for tensor in (
            tensor.data for part in (layer.mlp.gate_proj, layer.mlp.up_proj) for tensor in part.parameters()
        ):
            tensor[:22], tensor[22:44] = 0, tensor[44:66]
    (tmp_path / "little.txt").write_text("\n\n".join(tiny.sentences(30, seed=2)))  # calibration reads it many times
    job = {"data": tmp_path / "little.txt", "own_text": 0, "sparsity": 0.2, "seq_len": 64, "out": tmp_path / "run"}
    dsprune.prune(tiny.save(model, tmp_path / "model"), **job)
    ids = torch.tensor([tiny.tokenizer()(tiny.sentences(1)[0]).input_ids])
    assert kl(load(tmp_path / "run/model"), model, ids) < 0.1


def test_saved_curvature_serves_another_sparsity_and_gives_the_same_model(run, trained, text, tmp_path, monkeypatch):
    job = JOB | {"data": text, "sparsity": 0.5}
    dsprune.prune(trained, out=tmp_path / "fresh", **job)
    monkeypatch.setattr(rounds, "measure", None)
    monkeypatch.setattr("dsprune.data.writing.Sampler", None)
    dsprune.prune(trained, out=tmp_path / "reusing", curvature=run, **job)
    torch.testing.assert_close(weights(tmp_path / "reusing"), weights(tmp_path / "fresh"), atol=0, rtol=0)
    dsprune.prune(
        trained, out=tmp_path / "aligned", curvature=run, **job | {"sparsity": 0.25, "milestones": [], "align": 4}
    )
    with pytest.raises(dsprune.UserError, match="does not apply: seed was 0 and is now 1"):
        dsprune.prune(trained, out=tmp_path / "reseeded", curvature=run, **job | {"seed": 1})
    with pytest.raises(dsprune.UserError, match="the model has other weights"):
        dsprune.prune(tiny.save(tiny.model(), tmp_path / "other"), out=tmp_path / "reseeded", curvature=run, **job)


def test_cocurve_starts_digs_and_the_run_resumes_among_the_gates(trained, text, tmp_path):
    job = JOB | {"data": text, "out": tmp_path, "tokens": "56k", "batch_tokens": 512, "method": "cocurve+digs"}
    job |= {"milestones": [0.4, 0.6], "checkpoint_every": 10, "runtime.keep_checkpoints": 99}
    summary, dense = dsprune.prune(trained, **job), block_weights(load(trained))
    for folder, sparsity in ("model", 0.7), ("milestones/40", 0.4), ("milestones/60", 0.6):
        assert 1 - block_weights(load(tmp_path / folder)) / dense == pytest.approx(sparsity, abs=0.005)
    assert 0.7 * 2 / 3 < scalars(tmp_path)["gates/sparsity"][1] < 0.55
    assert not summary["stalled"]
    assert summary["kl"] < 0.5 * summary["kl_after_cut"]
    finished = weights(tmp_path)
    for folder in tmp_path / "model", *sorted((tmp_path / "checkpoints").iterdir())[1:]:
        shutil.rmtree(folder)
    assert dsprune.prune(trained, **job)["resumed_from_step"] == 10
    torch.testing.assert_close(weights(tmp_path), finished, atol=0, rtol=0)


def test_a_stopped_run_repeats_only_the_round_that_it_was_in(run, trained, text, tmp_path, monkeypatch):
    calls = []

    def crashing(*args):
        calls.append(None)
        assert len(calls) != 3, "crash"
        return measure(*args)

    monkeypatch.setattr(rounds, "measure", crashing)
    with pytest.raises(AssertionError, match="crash"):
        dsprune.prune(trained, data=text, out=tmp_path, **JOB)
    shutil.rmtree(tmp_path / "milestones")
    dsprune.prune(trained, data=text, out=tmp_path, **JOB)
    assert len(calls) == 4 + 1
    assert (tmp_path / "milestones/40").exists()
    torch.testing.assert_close(weights(tmp_path), weights(run), atol=0, rtol=0)


def test_two_ranks_agree_with_one_on_work_that_does_not_divide(trained, chats, tmp_path):
    job = JOB | {"model": str(trained), "data": str(chats), "seq_len": 128}
    job |= {"cocurve.refit_tokens": 5100, "cocurve.batch_tokens": 3 * 128}
    jobs = {name: json.dumps([job | {"out": str(tmp_path / name)}]) for name in ("one", "two")}
    alone = launch.run(
        sys.executable, "-X", "importtime", "-m", "tests.runs.prune_each", jobs["one"], env=launch.ON_CPU
    )
    launch.run(*launch.launcher(2), "--module", "tests.runs.prune_each", jobs["two"], env=launch.ON_CPU)
    assert " deepspeed.runtime" not in alone.stderr
    assert round(5100 / text_of(tmp_path / "one").tokens_in(1)) % 3
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0)


def test_a_small_budget_goes_to_recovery_and_resumes(run, trained, text, tmp_path):
    job = JOB | {"data": text, "out": tmp_path, "tokens": "20k", "checkpoint_every": 15}
    summary, untrained = dsprune.prune(trained, **job), json.loads((run / "summary.json").read_text())
    assert summary["kl_after_cut"] == pytest.approx(untrained["kl"], rel=1e-3)
    assert summary["kl"] < 0.8 * untrained["kl"]
    finished = weights(tmp_path)
    for folder in tmp_path / "model", max((tmp_path / "checkpoints").iterdir()):
        shutil.rmtree(folder)
    assert dsprune.prune(trained, **job)["resumed_from_step"] == 30
    torch.testing.assert_close(weights(tmp_path), finished, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
@pytest.mark.parametrize("lr", [0, 0.05])
def test_the_refit_helps_behind_output_norms_and_in_a_narrower_model(family, lr, text, tmp_path):
    folder = tiny.save(tiny.model(family), tmp_path / "model")
    options = {"sparsity": 0.4, "hidden_size": 40, "seq_len": 64, "own_text": 0, "dtype": "float32"}
    dsprune.prune(folder, data=text, out=tmp_path / "run", cocurve={"step": 1, "refit_lr": lr}, **options)
    source = open_model(str(folder))
    mask = read_mask(tmp_path / "run/mask.json", source.architecture).mask
    models = load(tmp_path / "run/model"), slice_model(source, mask).load(torch.float32, torch.device("cpu"))
    fitted, unfitted = (held_out_kl(model, folder, tmp_path / "run") for model in models)
    assert fitted < 0.6 * unfitted


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
def test_no_data_no_tokens_and_nearly_nothing_left(family, tmp_path):
    folder = tiny.save(tiny.model(family), tmp_path / "model")
    summary = dsprune.prune(folder, sparsity=0.95, seq_len=32, out=tmp_path / "run")
    assert any(not layer["heads"] for layer in summary["layers"])
    assert block_weights(load(tmp_path / "run/model")) / block_weights(load(folder)) == pytest.approx(0.05, abs=0.005)
