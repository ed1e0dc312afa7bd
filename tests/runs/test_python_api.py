"""`dsprune.prune` with what people hold, in a process that goes on to other work."""

import json
import os
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoTokenizer

import dsprune
from dsprune.data.attachments import Beside
from dsprune.data.readers import read
from dsprune.in_memory import InMemory
from dsprune.run_folder import RunFolder
from tests import launch, tiny
from tests.runs.reading import load

JOB = {"sparsity": 0.3, "seq_len": 64, "own_text": 0, "dtype": "float32"}
JOB |= {"cocurve": {"curvature_tokens": 512, "refit_tokens": 1024}}


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def from_files(trained, text, tmp_path_factory):
    dsprune.prune(trained, data=text, out=(run := tmp_path_factory.mktemp("run")), **JOB)
    return run


def test_a_finished_run_holds_its_model_once(from_files):
    stored = [path for path in from_files.rglob("*.safetensors") if "model.norm.weight" in load_file(path)]
    assert stored == [from_files / "model/model.safetensors"]


@pytest.mark.parametrize("holder", ["texts", "records", "dataset"])
def test_what_is_in_memory_gives_the_model_that_files_give(trained, text, from_files, holder, tmp_path):
    model, tokenizer = load(trained), AutoTokenizer.from_pretrained(trained)
    data = {
        "texts": [each["text"] for each in records(text)],
        "records": records(text),
        "dataset": datasets.Dataset.from_list(records(text)),
    }[holder]
    for _ in "run", "finished":
        summary = dsprune.prune(model, tokenizer=tokenizer, data=data, out=tmp_path, **JOB)
    assert weights(tmp_path) == weights(from_files)
    assert not RunFolder(tmp_path).inputs.exists()
    if holder == "texts":
        with pytest.raises(dsprune.UserError, match="in memory, and keeps no copy"):
            dsprune.evaluate(tmp_path)
        scored = dsprune.evaluate(tmp_path, dense=model, tokenizer=tokenizer, dtype="float32")
        assert scored["kl"] == pytest.approx(summary["kl"], rel=1e-3)
        assert dsprune.plan(model, data=data, **JOB)["dense_parameters"] == model.num_parameters()


def test_conversations_in_a_list(trained, chats, tmp_path):
    dsprune.prune(trained, data=chats, out=tmp_path / "file", **JOB)
    dsprune.prune(trained, data=[each["messages"] for each in records(chats)], out=tmp_path / "list", **JOB)
    assert weights(tmp_path / "list") == weights(tmp_path / "file")


@pytest.mark.parametrize("how", ["wrapped", "merged", "injected", "compiled"])
def test_an_adapter_in_memory_is_merged_and_the_callers_model_is_untouched(trained, how, tmp_path):
    targets = ["q_proj", "down_proj", "lm_head"]  # the head is tied to the embeddings, which must not change with it
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["model.norm"], init_lora_weights=False)
    model = load(trained)
    model.generation_config.temperature = 0.6  # with do_sample off, which transformers refuses to save
    if how == "merged":
        config.target_modules.remove("lm_head")
    if how == "injected":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    if how == "merged":
        model.merge_adapter()
    ids, state = torch.arange(20)[None], {name: each.clone() for name, each in model.state_dict().items()}
    in_memory = InMemory(tmp_path / "inputs", tiny.tokenizer())
    name = in_memory.model("model", torch.compile(model) if how == "compiled" else model)
    with in_memory.written():
        torch.testing.assert_close(load(name)(ids).logits, model.eval()(ids).logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not torch.allclose(model(ids).logits, load(trained)(ids).logits, atol=1e-2)


@pytest.mark.parametrize(
    ("data", "places"),
    [
        (["a.jsonl", "my corpus/b.jsonl", "s3://bucket/*.bin"], ["a.jsonl", "my corpus/b.jsonl", "s3://bucket/*.bin"]),
        (["Some words.", "More words.", "tests"], ["data-1.jsonl"]),
        ([("Q1", "A1"), ("Q2", "A2")], ["data-1.jsonl"]),
        ([[5, 6, 7], torch.arange(3)], ["data-1.jsonl"]),
        (["没有空格", "也没有空格"], ["data-1.jsonl"]),
        ([["Some words."], "a.jsonl", [{"text": "A record."}]], ["data-1.jsonl", "a.jsonl", "data-3.jsonl"]),
    ],
)
def test_paths_are_told_from_texts(data, places, tmp_path):
    assert [each.removeprefix(f"{tmp_path}/") for each in InMemory(tmp_path).data(data)] == places


def test_images_in_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (4, 4)).save("here.png")
    in_memory = InMemory(Path("inputs"))
    (name,) = in_memory.data([{"image": each, "text": "Black."} for each in (Image.open("here.png"), "here.png")])
    with in_memory.written():
        held, named = (each.images[0] for each in read(Path(name).read_bytes(), name, None, Beside(str(tmp_path))))
    assert held.content.startswith(b"\x89PNG")
    assert named.location == str(tmp_path / "here.png")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda folder: {"model": load(folder)}, "needs its tokenizer"),
        (lambda folder: {"model": folder, "tokenizer": tiny.tokenizer()}, "brings its own"),
        (lambda folder: {"model": folder, "data": iter(["A text."])}, "cannot be a list_iterator"),
        (lambda folder: {"model": torch.nn.Linear(1, 1), "tokenizer": tiny.tokenizer()}, "not a transformers model"),
    ],
)
def test_what_cannot_be_used_is_named(trained, given, message, tmp_path):
    with pytest.raises(dsprune.UserError, match=message):
        dsprune.prune(out=tmp_path / "run", **JOB | given(trained))
    assert not any(tmp_path.iterdir())


_THEN_OTHER_WORK = """
import json, os, signal, sys
import torch, torch.distributed as dist, transformers, dsprune

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)]
    handlers, random = [*handlers, sys.excepthook], torch.get_rng_state().tolist()
    return dict(os.environ), dist.is_initialized(), torch.get_num_threads(), handlers, random, sys.stdout

prune, job = dsprune.prune, json.loads(sys.argv[-1])
before = state()
torch.set_default_dtype(torch.bfloat16)
with torch.no_grad():
    prune(**job)
assert torch.get_default_dtype() == torch.bfloat16
torch.set_default_dtype(torch.float32)
assert state() == before
model = transformers.AutoModelForCausalLM.from_pretrained(job["out"] + "/model", trust_remote_code=True)
if "RANK" in os.environ:  # on the launcher's own port
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    assert total == 2
    dist.destroy_process_group()
else:
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
    options = transformers.TrainingArguments(job["out"] + "-tuned", max_steps=1, report_to=[], use_cpu=True)
    assert transformers.Trainer(model, options, train_dataset=rows).train().global_step == 1
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_process_is_left_as_it_was(trained, text, ranks, tmp_path):
    job = {"model": str(trained), "data": str(text), "out": str(tmp_path / "run"), "runtime.report": False}
    job |= JOB | {"tokens": 20 * 128, "batch_tokens": 128}
    (script := tmp_path / "script.py").write_text(_THEN_OTHER_WORK)
    launched = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "DS_ACCELERATOR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    fresh = {name: value for name, value in os.environ.items() if name not in launched} | {"CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable] if ranks == 1 else launch.launcher(ranks)
    launch.run(*words, script, json.dumps(job), env=fresh if ranks == 1 else launch.ON_CPU)
