"""`dsprune eval --tasks` and lm-eval's own command, against the same figures computed with transformers."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsprune
from dsprune.cli import main
from dsprune.evaluation import describe
from dsprune.export.hf import export_hf
from dsprune.models.folder import open_model
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model
from tests import tiny
from tests.units.masks import random_mask

TASKS = Path(__file__).parents[2] / "examples" / "lm_eval"
needs_lm_eval = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="the eval extra is not installed")


def by_lm_eval(model, data):
    """Bits per byte, and the log-probability of every choice. `data` holds the tasks' files."""
    command = [sys.executable, "-m", "lm_eval", "run", "--model", "hf", "--device", "cpu", "--batch_size", "4"]
    command += ["--model_args", f"pretrained={model},trust_remote_code=True,dtype=float32"]
    command += ["--include_path", TASKS, "--tasks", "local_text,local_choice"]
    command += ["--log_samples", "--output_path", "scores"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(data / "cache")}
    # Earlier runs in this process leave these set, and lm-eval would look for other ranks.
    alone = {key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    subprocess.run(command, cwd=data, env=alone | offline, check=True)
    results = json.loads(next(data.glob("scores/*/results_*.json")).read_text())["results"]
    samples = sorted(read(next(data.glob("scores/*/samples_local_choice_*.jsonl"))), key=lambda each: each["doc_id"])
    choices = [[float(score) for score, _ in sample["filtered_resps"]] for sample in samples]
    return results["local_text"]["bits_per_byte,none"], torch.tensor(choices)


@torch.no_grad()
def by_transformers(folder, data):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    words = AutoTokenizer.from_pretrained(folder)

    def log_probability(ids, given):
        ids = torch.tensor(ids)
        return model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[given - 1 :].sum().item()

    texts = [line["text"] for line in read(data / "text.jsonl")]
    total = sum(log_probability([words.bos_token_id, *words.encode(text)], 1) for text in texts)
    choices = [
        [
            log_probability(words.encode(f"{line['context']} {choice}"), len(words.encode(line["context"])))
            for choice in line["choices"]
        ]
        for line in read(data / "choices.jsonl")
    ]
    return -total / math.log(2) / len("".join(texts).encode()), torch.tensor(choices)


def read(path):
    with path.open() as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture
def folder(tmp_path):
    """With a dense and a per-layer model, and the files of both tasks."""
    source = open_model(str(tiny.save(tiny.model(), tmp_path / "dense")))
    mask = random_mask(Units(source.architecture), 0, empty=[(0, "attention"), (2, "ffn")])
    export_hf(slice_model(source, mask), tmp_path / "model")
    texts = tiny.sentences(6)
    questions = [{"context": text, "choices": ["Ada sees", "Émile", "eels, 3"], "answer": 0} for text in texts]
    for name, lines in ("text", [{"text": text} for text in texts]), ("choices", questions):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return tmp_path


@needs_lm_eval
def test_lm_eval_scores_a_per_layer_folder(folder):
    scores = by_lm_eval(folder / "model", folder)
    torch.testing.assert_close(scores, by_transformers(folder / "model", folder), rtol=1e-5, atol=0)


@needs_lm_eval
def test_eval_hands_both_models_over_without_running_their_code(folder, monkeypatch, capsys):
    expected = {name: by_transformers(folder / name, folder) for name in ("model", "dense")}
    (folder / "model/modeling_sliced.py").write_text("raise SystemExit('executed')")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    words = f"eval model --dense dense --data text.jsonl --seq-len 32 --dtype float32 --include-path {TASKS} --json"
    main([*words.split(), "--tasks", "local_text,local_choice"])
    result = json.loads(capsys.readouterr().out)
    for role, (bits, choices) in zip(("pruned", "dense"), expected.values(), strict=True):
        assert result[role]["tasks"]["local_text"]["bits_per_byte"] == pytest.approx(bits, rel=1e-5)
        assert result[role]["tasks"]["local_choice"]["acc"] == pytest.approx((choices.argmax(1) == 0).double().mean())
    assert "local_text: bits_per_byte" in describe(result)
    with pytest.raises(dsprune.UserError, match="no task named nonsense"):
        dsprune.evaluate("model", dense="dense", data="text.jsonl", tasks="nonsense")


def test_without_lm_eval_the_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(dsprune.UserError, match="the extra `eval`"):
        dsprune.evaluate(folder / "model", dense=folder / "dense", data=folder / "text.jsonl", tasks="arc_easy")
