"""A run knows its inputs by their content."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import dsprune
from dsprune.data import Corpus
from tests import tiny
from tests.runs.reading import rewind, snapshot

JOB = {"model": "model", "sparsity": 0.3, "data": "text.jsonl", "seq_len": 64, "own_text": 0, "dtype": "float32"}
JOB |= {"tokens": 20 * 128, "batch_tokens": 128, "checkpoint_every": 10, "method": "digs"}


@pytest.fixture(scope="module")
def project(trained, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(trained, folder / "model")
    shutil.copy(text, folder / "text.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        dsprune.prune(out="finished", **JOB)
    rewind(folder / "finished", folder / "stopped", 10)
    return folder


@pytest.fixture(autouse=True)
def moved(project, tmp_path, monkeypatch):
    shutil.copytree(project, tmp_path / "moved", copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path / "moved")
    hidden = project.rename(project.with_name("hidden"))
    yield tmp_path / "moved"
    hidden.rename(project)


def other_rope():
    path = Path("model/config.json")
    path.write_text(path.read_text().replace('"rope_theta": 10000.0', '"rope_theta": 500000.0'))


def other_last_weight():
    tensors = {name: each.clone() for name, each in load_file("model/model.safetensors").items()}
    tensors["model.embed_tokens.weight"][-1, -1] += 0.5
    save_file(tensors, "model/model.safetensors")


def other_template():
    tiny.tokenizer(tiny.CHAT_TEMPLATE.replace("\n", ":")).save_pretrained("model")


def other_text():
    Path("text.jsonl").write_text("".join(json.dumps({"text": f"Z {each}"}) + "\n" for each in tiny.sentences(600)))


def test_a_moved_project_resumes_to_the_same_model():
    assert dsprune.prune(out="stopped", **JOB)["resumed_from_step"] == 10
    assert Path("stopped/model/model.safetensors").read_bytes() == Path("finished/model/model.safetensors").read_bytes()


def test_a_moved_run_is_scored_and_forked():
    summary = json.loads(Path("finished/summary.json").read_text())
    assert dsprune.evaluate("finished", dtype="float32")["kl"] == pytest.approx(summary["kl"], rel=1e-3)
    fork = {"fork": "finished/checkpoints/step-000000020-recover-end", "out": "fork", "tokens": 23 * 128}
    assert dsprune.prune(**fork)["steps"] == 23


@pytest.mark.parametrize("run", ["stopped", "finished"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (other_rope, "rope_theta was 10000 and is now 500000"),
        (other_last_weight, "the model has other weights now"),
        (other_template, "the model has another chat template now"),
        (other_text, "text.jsonl"),
    ],
)
def test_other_content_under_the_same_name_is_refused(moved, run, change, message):
    change()
    before = snapshot(moved)
    with pytest.raises(dsprune.UserError, match=message):
        dsprune.prune(out=run, **JOB)
    assert snapshot(moved) == before


def test_eval_names_a_dense_model_that_has_changed():
    other_last_weight()
    with pytest.raises(dsprune.UserError, match=r"moved/model is not what the run .* other weights now.* --dense"):
        dsprune.evaluate("finished")


def test_data_that_changed_after_a_dry_run_is_read_again():
    dsprune.prune(out="run", dry_run=True, **JOB)
    other_text()
    dsprune.prune(out="run", **JOB)
    assert "Z " in tiny.tokenizer().decode(Corpus(Path("run/data")).held_out(64, 1024).input_ids.flatten())


def test_a_run_keeps_the_revision_that_it_began_with(moved, monkeypatch):
    def publish(commit):
        shutil.copytree("model", repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    repository = moved / "cache/models--owner--name"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(moved / "cache"))
    publish("a" * 40)
    summary = dsprune.prune(out="run", **JOB | {"model": "owner/name"})
    other_last_weight()
    publish("b" * 40)
    assert dsprune.prune(out="run", **JOB | {"model": "owner/name"})["kl"] == summary["kl"]
    assert dsprune.evaluate("run", dtype="float32")["kl"] == pytest.approx(summary["kl"], rel=1e-3)


def test_a_fork_knows_its_parent_by_content():
    checkpoint, more = "checkpoints/step-000000020-recover-end", {"out": "fork", "tokens": 23 * 128}
    summary = dsprune.prune(fork=f"finished/{checkpoint}", **more)
    Path("finished").rename("renamed")
    assert dsprune.prune(fork=f"renamed/{checkpoint}", **more)["kl"] == summary["kl"]
    dsprune.prune(out="finished", seed=1, **JOB)
    with pytest.raises(dsprune.UserError, match="is another checkpoint now"):
        dsprune.prune(fork=f"finished/{checkpoint}", **more)
