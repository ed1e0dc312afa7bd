"""The published protocol, against stock transformers with masks."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.published import protocol
from dsprune.cocurve.published.features import by_ablation, by_backward
from dsprune.cocurve.published.groups import Groups
from dsprune.cocurve.streaming import StreamedModel
from dsprune.models.families import Space
from dsprune.models.folder import open_model
from dsprune.parallel.world import join_world
from dsprune.units.gating import GatedModel
from dsprune.units.layout import Units
from tests import launch, tiny
from tests.runs.reading import block_weights, load, text_of

ROWS, SIZES = 37, [24, 24, 22, 22, 22, 22]  # a layer's two KV groups and four FFN groups, in output columns
JOB = {
    "sparsity": 0.3,
    "seq_len": 64,
    "dtype": "float32",
    "cocurve.curvature_tokens": ROWS * 64,
    "published": {"ffn_groups": 4, "protected_layers": 0, "selection_tokens": 1024},
}


@pytest.fixture(scope="module")
def run(trained, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    dsprune.prune(trained, data=text, out=folder, **JOB)
    return folder


def masked_logits(model, ids, masks):
    """`masks` has one entry a group, or one for each row, position and group."""
    spread = masks.repeat_interleave(torch.tensor(SIZES * 3), dim=-1).split([48, 88] * 3, dim=-1)
    projections = [part for layer in model.model.layers for part in (layer.self_attn.o_proj, layer.mlp.down_proj)]
    hooks = [
        projection.register_forward_pre_hook(lambda _, inputs, mask=mask: inputs[0] * mask)
        for projection, mask in zip(projections, spread, strict=True)
    ]
    logits = model(ids).logits.flatten(0, 1)
    for hook in hooks:
        hook.remove()
    return logits


def saved_fisher(run):
    (state,) = map(load_file, run.glob("curvature/*"))
    return state["sum"] / state["counts"][1]


def streamed(trained, run):
    source, world = open_model(str(trained)), join_world()
    calibration = Calibration.share(text_of(run).read(range(8)), world, 8, seeds=range(8))
    return StreamedModel(source, torch.float32, world.device, 64), Groups(Units(source.architecture), 4, 0), calibration


@torch.no_grad()
def test_the_streamed_matrix_equals_that_of_stored_features(run, trained):
    model, ids = load(trained), text_of(run).read(range(ROWS)).input_ids
    dense, likeliest = masked_logits(model, ids, torch.ones(18)).topk(256)
    p = dense.softmax(-1)
    deltas = torch.stack([dense - masked_logits(model, ids, mask).gather(1, likeliest) for mask in 1 - torch.eye(18)])
    features = (p.sqrt() * (deltas - (p * deltas).sum(-1, keepdim=True))).flatten(1).double()
    torch.testing.assert_close(saved_fisher(run), features @ features.T / ids.numel(), rtol=1e-3, atol=1e-6)


def test_the_backward_route_equals_the_mask_gradients_of_stock_transformers(run, trained, tmp_path):
    model, groups, calibration = streamed(trained, run)
    masks = torch.ones(8, 64, 18, requires_grad=True)
    logits = masked_logits(load(trained), calibration.parts[0].input_ids.cpu(), masks)
    labels = (logits.softmax(-1).cumsum(-1) < calibration.draws[0][:, None].cpu()).sum(-1)
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), masks)
    (features,) = by_backward(model, groups, calibration, tmp_path / "spill")
    torch.testing.assert_close(features.cpu(), expected.flatten(0, 1).T, rtol=1e-3, atol=1e-4)
    assert not (tmp_path / "spill").exists()


@torch.no_grad()
def test_with_small_ablations_the_matrix_predicts_the_kl_of_small_changes(run, trained):
    model, groups, calibration = streamed(trained, run)
    fisher = sum(each @ each.T for each in by_ablation(model, groups, calibration, strength=0.002)).cpu().double() / 512
    stock, ids = load(trained).double(), calibration.parts[0].input_ids.cpu()
    log_p = masked_logits(stock, ids, torch.ones(18)).log_softmax(-1)
    for x in 0.01 * torch.rand(5, 18, generator=torch.Generator().manual_seed(0), dtype=torch.float64):
        measured = (log_p.exp() * (log_p - masked_logits(stock, ids, 1 - x).log_softmax(-1))).sum(-1).mean().item()
        assert (x @ fisher @ x).item() / 2 == pytest.approx(measured, rel=0.03)
        assert (x.square() @ fisher.diagonal()).item() / 2 != pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_ablation_and_repair_work_through_caps_output_norms_and_fused_projections(family, text, tmp_path):
    folder = tiny.save(tiny.model(family), tmp_path / "model")
    job = JOB | {"data": text, "own_text": 0, "cocurve.curvature_tokens": 512, "published.interaction": 0}
    plain, repaired = (
        dsprune.prune(folder, out=tmp_path / how, **job | {"published.repair": how}) for how in ("none", "refine")
    )
    assert repaired["kl"] < plain["kl"]
    model, groups, calibration = streamed(folder, tmp_path / "none")
    energies = sum(each.square().sum(1) for each in by_ablation(model, groups, calibration, strength=0.002)).cpu() / 512
    stock, ids = load(folder).double(), calibration.parts[0].input_ids.cpu()
    stock.set_attn_implementation("eager")
    log_p, gated = stock(ids).logits.log_softmax(-1), GatedModel(stock, groups.units, layers=False, width=False)
    for group, energy in list(zip(groups.all, energies, strict=True))[::4]:
        gated.set(torch.ones(groups.units.count).index_fill(0, group.members[group.space is Space.QUERY :], 0.99))
        measured = (log_p.exp() * (log_p - stock(ids).logits.log_softmax(-1))).sum(-1).mean().item()
        assert 0.01**2 * energy.item() / 2 == pytest.approx(measured, rel=0.05)


def test_two_ranks_find_the_same_matrix_and_model_on_work_that_does_not_divide(run, trained, text, tmp_path):
    job = JOB | {"model": str(trained), "data": str(text)}
    backward = {"published.route": "backward", "published.repair": "refine", "cocurve.batch_tokens": 3 * 64}
    dsprune.prune(out=tmp_path / "one-backward", **job | backward)
    jobs = [job | {"out": str(tmp_path / "ablation")}, job | backward | {"out": str(tmp_path / "backward")}]
    launch.run(*launch.launcher(2), "--module", "tests.runs.prune_each", json.dumps(jobs), env=launch.ON_CPU)
    for pair in (run, tmp_path / "ablation"), (tmp_path / "one-backward", tmp_path / "backward"):
        torch.testing.assert_close(*map(saved_fisher, pair), rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(*(load_file(each / "model/model.safetensors") for each in pair), rtol=0, atol=1e-3)


def test_a_stopped_measurement_goes_on_from_its_last_wave(run, trained, text, tmp_path, monkeypatch):
    waves = []

    def crashing(*args):
        waves.append(args[2].tokens // 64)
        assert len(waves) != 2, "crash"
        return by_ablation(*args)

    monkeypatch.setattr(protocol, "by_ablation", crashing)
    with pytest.raises(AssertionError, match="crash"):
        dsprune.prune(trained, data=text, out=tmp_path, **JOB)
    dsprune.prune(trained, data=text, out=tmp_path, **JOB)
    assert waves == [16, 16, 16, 5]
    assert torch.equal(saved_fisher(tmp_path), saved_fisher(run))


def test_each_repair_helps_and_one_matrix_serves_all(run, trained, text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(protocol, "by_ablation", None)
    job = JOB | {"data": text, "curvature": run, "sparsity": 0.5, "milestones": [0.3]}
    plain, obs, refined = (
        dsprune.prune(trained, out=tmp_path / how, **job | {"published.repair": how})
        for how in ("none", "obs", "refine")
    )
    assert plain["kl"] > obs["kl"] > refined["kl"]
    assert plain["layers"] == refined["layers"]
    assert block_weights(load(tmp_path / "none/milestones/30")) == block_weights(load(run / "model"))
    tried, taken = re.findall(r"strength: (.*)\. Taking ([\d.]+)\.", capsys.readouterr().out)[-1]
    kl = dict(each.split(": ") for each in tried.split(", "))
    assert float(kl[taken]) == min(map(float, kl.values()))


def test_the_guards_hold(text, tmp_path):
    folder = tiny.save(tiny.model(num_hidden_layers=24), tmp_path / "model")
    job = {"sparsity": 0.3, "seq_len": 32, "own_text": 0, "cocurve": {"protocol": "published", "curvature_tokens": 32}}
    summary = dsprune.prune(folder, data=text, out=tmp_path / "run", **job, published={"interaction": 1})
    sizes = [
        [sum(p.numel() for p in layer.parameters() if p.ndim == 2) for layer in load(each).model.layers]
        for each in (folder, tmp_path / "run/model")
    ]
    lost = [1 - kept / whole for whole, kept in zip(*sizes, strict=True)]
    assert lost[:2] == lost[-2:] == [0, 0]
    assert 0.4 < max(lost) <= 0.45
    assert 0.3 <= summary["sparsity"] < 0.31
