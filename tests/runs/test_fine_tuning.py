"""Cross-entropy in the loss, and the supervised last stage."""

import json

import pytest
import torch
import torch.nn.functional as F

import dsprune
from dsprune.data import Corpus, preparing
from dsprune.distill.checkpoint import Checkpoint
from tests import tiny
from tests.runs.reading import load, rewind, scalars, text_of

JOB = {"method": "digs", "sparsity": 0.4, "seq_len": 128, "batch_tokens": 256, "dtype": "float32"}
JOB |= {"checkpoint_every": 5, "runtime.keep_checkpoints": 99, "train.validation_tokens": 1024, "own_text": 0}


@pytest.fixture(scope="module")
def job(trained, text, tmp_path_factory):
    """The responses are unlike anything that the teacher would write."""
    path = tmp_path_factory.mktemp("data") / "shouts.jsonl"
    turns = (
        [{"role": "user", "content": each[:20]}, {"role": "assistant", "content": "NO WAY"}]
        for each in tiny.sentences(400)
    )
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return JOB | {"model": trained, "data": [text, path], "tokens": 12_000, "sft": {"tokens": 6000, "lr": 3e-3}}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    dsprune.prune(out=(out := tmp_path_factory.mktemp("runs") / "run"), **job)
    return out


@torch.no_grad()
def log_probabilities(model, rows):
    logits = model(rows.input_ids, position_ids=rows.position_ids, use_cache=False).logits
    return logits[rows.loss_mask].log_softmax(-1)


def test_fine_tuning_is_cross_entropy_on_the_conversations_within_the_budget(run):
    summary, (folder,) = json.loads((run / "summary.json").read_text()), run.glob("checkpoints/*-recover-end")
    before, curves = Checkpoint.open(folder), scalars(run)
    step, rows = before.state["progress"]["step"], text_of(run).supervised().read(range(2))
    assert set(tiny.tokenizer().decode(rows.labels[rows.loss_mask], skip_special_tokens=True)) == set("NO WAY")
    expected = F.nll_loss(
        log_probabilities(before.student.model.load(torch.float32, torch.device("cpu")), rows),
        rows.labels[rows.loss_mask],
    )
    assert curves["train/loss"][step + 1] == pytest.approx(expected.item(), rel=1e-4)
    assert curves["train/loss"][summary["steps"]] < 0.5 * expected
    assert max(rate for at, rate in curves["train/lr"].items() if at > step) == pytest.approx(3e-3, rel=0.1)
    assert 12_000 - 256 < summary["tokens"] <= 12_000
    assert summary["sft_tokens"] == pytest.approx(6000, abs=256)
    assert summary["kl"] > summary["kl_before_sft"]


@pytest.mark.parametrize("later", [0, 7])
def test_it_resumes_exactly(job, run, tmp_path, later):
    (folder,) = run.glob("checkpoints/*-recover-end")
    rewind(run, tmp_path / "run", int(folder.name.split("-")[1]) + later)
    assert dsprune.prune(out=tmp_path / "run", **job)["resumed_from_step"]
    assert len({(each / "model" / "model.safetensors").read_bytes() for each in (run, tmp_path / "run")}) == 1


def test_a_fork_from_before_it_goes_on_distilling(run, tmp_path):
    (folder,) = run.glob("checkpoints/*-recover-end")
    longer = dsprune.prune(fork=folder, out=tmp_path / "longer", tokens=8000, sft={"tokens": 500})
    assert longer["sft_tokens"] == pytest.approx(500, abs=256)
    assert "kl_before_sft" not in dsprune.prune(fork=folder, out=tmp_path / "none", tokens=7000, sft={"tokens": 0})
    with pytest.raises(dsprune.UserError, match=r"sft\.tokens cannot be 6000"):
        dsprune.prune(fork=folder, out=tmp_path / "short", tokens=8000)


def test_enough_conversations_are_read_however_small_their_share(job, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "MIN_TOKENS_READ", 1)
    sources, counts = list(map(str, job["data"])), []
    for wanted in 0, 4000:
        folder = tmp_path / str(wanted)
        preparing.prepare(
            sources, tiny.tokenizer(tiny.CHAT_TEMPLATE), folder, field=None, tokens=100, chat_tokens=wanted
        )
        counts.append(sum(shard.tokens for shard in Corpus(folder).shards if shard.kind == "chat"))
    assert counts[0] < 4000 < counts[1]


def test_a_share_of_cross_entropy_is_in_the_loss_and_a_fork_adds_fine_tuning(trained, text, chats, tmp_path):
    student = tiny.save(tiny.model(), tmp_path / "student", tiny.tokenizer(tiny.CHAT_TEMPLATE))
    train = {"cross_entropy": 0.25, "dense_steps": 1}
    first = dsprune.prune(student, teacher=trained, data=text, out=tmp_path / "run", tokens=6000, train=train, **JOB)
    rows = text_of(tmp_path / "run").read(range(2))
    log_q, log_p = (log_probabilities(load(each), rows) for each in (student, trained))
    expected = 0.75 * F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    expected += 0.25 * F.nll_loss(log_q, rows.labels[rows.loss_mask])
    assert scalars(tmp_path / "run")["train/loss"][1] == pytest.approx(expected.item(), rel=1e-4)
    (last,) = (tmp_path / "run").glob("checkpoints/*-recover-end")
    tuned = dsprune.prune(fork=last, data=chats, out=tmp_path / "tuned", tokens=8000, sft={"tokens": 2000})
    assert tuned["sft_tokens"] == pytest.approx(8000 - first["tokens"], abs=512)
    assert tuned["perplexity"] < tuned["perplexity_before_sft"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sft": {"tokens": 13_000}}, "part of --tokens"),
        ({"sft": {"tokens": 10}}, "sft.tokens cannot be 10"),
        ({"sft": {"lr": 1e-5}}, "sft.lr needs sft.tokens"),
        ({"data": [], "own_text": None}, "needs --data"),
        ({"seq_len": 16}, "Raise --seq-len"),
        ({"sft": {"tokens": 12_000}}, "digs trains"),
    ],
)
def test_settings_that_cannot_work_are_refused(job, tmp_path, changes, words):
    with pytest.raises(dsprune.UserError, match=words):
        dsprune.prune(out=tmp_path / "run", **job | changes)
    assert not (tmp_path / "run").exists()
