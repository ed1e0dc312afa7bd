"""Whole runs on real ranks, compared with each other and with plain torch."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from dsprune.distill.checkpoint import Checkpoint
from tests import ranks, tiny
from tests.launch import STRICT
from tests.runs.prune_each import prune_each
from tests.runs.reading import rewind, scalars, text_of

DENSE_STEPS, ROWS, LENGTH, LR, CLIP = 4, 6, 128, 1e-3, 0.5
BETAS = (0.9, 0.95)


@pytest.fixture(scope="module")
def runs(trained, chats, tmp_path_factory):
    """One job, in float32, on conversations of unequal lengths, under several layouts."""
    folder = tmp_path_factory.mktemp("layouts")
    tiny.save(
        tiny.model("llama", hidden_size=36, intermediate_size=87, num_key_value_heads=3, vocab_size=273),
        folder / "student",
        tiny.tokenizer(tiny.CHAT_TEMPLATE),
    )
    (folder / "strict.json").write_text(json.dumps({"zero_optimization": STRICT | {"sub_group_size": 1000}}))
    offload = STRICT | {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    (folder / "offload.json").write_text(json.dumps({"zero_optimization": offload}))
    job = {
        "model": str(folder / "student"),
        "teacher": str(trained),
        "data": str(chats),
        "method": "digs",
        "sparsity": 0.5,
        "tokens": "20k",
        "seq_len": LENGTH,
        "batch_tokens": ROWS * LENGTH,
        "dtype": "float32",
        "checkpoint_every": 10,
        "ds_config": str(folder / "strict.json"),
        "train": {"dense_steps": DENSE_STEPS, "lr": LR, "warmup_steps": 0, "clip": CLIP, "eps": 1e-6, "betas": BETAS},
    }

    def start(count, **layouts):
        jobs = [job | {"out": str(folder / name)} | changes for name, changes in layouts.items()]
        ranks.run(count, folder / "log", prune_each, jobs)

    unfrozen = {"train.freeze_embeddings": False}
    cocurve = {"model": str(trained), "method": "cocurve", "tokens": 0, "teacher": None, "train": {}}
    cocurve |= {"cocurve": {"refit_tokens": 5100, "batch_tokens": 3 * LENGTH, "step": 0.25}}
    start(1, cocurve=cocurve, one={}, accumulated={"micro_batch": 2}, one_unfrozen=unfrozen)
    rewind(folder / "one", folder / "resumed", 10)
    rewind(folder / "one", folder / "resumed_in_recovery", 20)
    start(
        2,
        two={},
        uneven={"micro_batch": 2, "runtime.recompute": True},
        offloaded={"ds_config": str(folder / "offload.json")},
        two_unfrozen=unfrozen | {"micro_batch": 1},
        resumed={},
        resumed_in_recovery={"tp": 2},
        tp2={"tp": 2},
        cocurve_tp2=cocurve | {"tp": 2},
        tp2_by_tokens=unfrozen | {"tp": 2, "runtime.sequence_parallel": True, "runtime.recompute": True},
    )
    rewind(folder / "tp2", folder / "resumed_from_tp2", 10)
    start(
        4,
        tp2_dp2={"tp": 2, "micro_batch": 2},
        tp2_dp2_offloaded=unfrozen
        | {"tp": 2, "runtime.sequence_parallel": True, "ds_config": str(folder / "offload.json")},
        resumed_from_tp2={"tp": 4, "runtime.sequence_parallel": True},  # more ranks than KV groups
        cocurve_tp2_dp2=cocurve | {"tp": 2},
        cocurve_tp4=cocurve | {"tp": 4},
    )
    return folder


LIKE = {
    "one": "accumulated two uneven offloaded resumed resumed_in_recovery tp2 tp2_dp2 resumed_from_tp2",
    "one_unfrozen": "two_unfrozen tp2_by_tokens tp2_dp2_offloaded",
}


@pytest.mark.parametrize(("name", "reference"), [(name, key) for key in LIKE for name in LIKE[key].split()])
def test_layouts_agree_on_loss_multiplier_mask_and_weights(runs, name, reference):
    ours, theirs = (scalars(runs / run) for run in (name, reference))
    assert max(theirs["gates/lambda"].values()) > 0
    assert max(theirs["train/grad_norm"].values()) > CLIP
    for curve in (
        "train/loss",
        "train/grad_norm",
        "gates/lambda",
        "gates/sparsity",
        "held_out/kl",
        "held_out/perplexity",
        "held_out/top1_agreement",
    ):
        assert ours[curve] == pytest.approx(theirs[curve], rel=2e-3, abs=1e-6), curve
    finals = [Checkpoint.open(max((runs / run / "checkpoints").iterdir())) for run in (name, reference)]
    assert torch.equal(finals[0].student.unit_ids, finals[1].student.unit_ids)
    weights = [load_file(runs / run / "model" / "model.safetensors") for run in (name, reference)]
    torch.testing.assert_close(*weights, atol=5e-5, rtol=0)


@pytest.mark.parametrize("name", ["cocurve_tp2", "cocurve_tp2_dp2", "cocurve_tp4"])
def test_cocurve_agrees_under_tensor_parallelism(runs, name):
    weights = [load_file(runs / run / "model" / "model.safetensors") for run in (name, "cocurve")]
    errors = torch.cat([(tensor - weights[1][key]).abs().flatten() for key, tensor in weights[0].items()])
    # Adam divides a gradient by its own size, so on some processors rounding moves a stray weight by part of a step.
    assert (errors > 1e-4).sum() <= 1
    assert errors.max() < 3e-4


def test_resumed_runs_say_where_they_started(runs):
    names = "one", "resumed", "resumed_in_recovery"
    summaries = [json.loads((runs / name / "summary.json").read_text()) for name in names]
    assert [summary["resumed_from_step"] for summary in summaries] == [None, 10, 20]
    assert 10 < summaries[0]["cut_step"] < 20 < summaries[0]["steps"]


@pytest.mark.parametrize(("name", "frozen"), [("uneven", True), ("two_unfrozen", False), ("tp2_dp2_offloaded", False)])
def test_dense_steps_equal_plain_torch(runs, trained, name, frozen):
    student, teacher = (AutoModelForCausalLM.from_pretrained(path) for path in (runs / "student", trained))
    student.get_input_embeddings().requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(student.parameters(), LR, BETAS, 1e-6, weight_decay=0)
    stream, losses = text_of(runs / name), []
    for step in range(DENSE_STEPS):
        batch = stream.read(range(step * ROWS, (step + 1) * ROWS))
        assert len(set(batch.loss_mask.sum(1).tolist())) > 1
        log_q, log_p = (
            model(batch.input_ids, position_ids=batch.position_ids, use_cache=False)
            .logits[batch.loss_mask][:, :263]
            .log_softmax(-1)
            for model in (student, teacher)
        )
        losses.append(F.kl_div(log_q, log_p.detach(), log_target=True, reduction="batchmean"))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    logged = list(scalars(runs / name)["train/loss"].values())[:DENSE_STEPS]
    assert logged == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    saved = Checkpoint.open(runs / name / "checkpoints" / f"step-{DENSE_STEPS:09}-dense-end").student
    torch.testing.assert_close(dict(saved.model.weights), dict(student.named_parameters()), atol=1e-5, rtol=0)
    for moment, tensors in saved.moments.items():
        expected = {name: optimizer.state[p][moment] for name, p in student.named_parameters() if p.requires_grad}
        torch.testing.assert_close(dict(tensors), expected, atol=1e-6, rtol=1e-3)


def test_compiled_blocks_under_tensor_parallelism_train_as_eager_ones_do(text, tmp_path):
    """One rank has no heads, so the two compile different graphs."""
    model = tiny.save(tiny.model(num_hidden_layers=1, num_key_value_heads=1), tmp_path / "model")
    job = {"model": model, "data": text, "own_text": 0, "method": "digs", "sparsity": 0.4, "dtype": "float32", "tp": 2}
    job |= {"tokens": 24 * 256, "seq_len": 64, "batch_tokens": 256, "runtime.sequence_parallel": True}
    jobs = [job | {"out": tmp_path / policy, "runtime.compile": policy} for policy in ("never", "always")]
    ranks.run(2, tmp_path / "log", prune_each, jobs)
    compiled, eager = (scalars(tmp_path / policy)["train/loss"] for policy in ("always", "never"))
    assert compiled == pytest.approx(eager, rel=5e-3, abs=1e-6)
