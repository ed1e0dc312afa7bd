import fcntl
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import MixtralConfig

from dsprune.cli import main
from dsprune.models.folder import open_model
from tests import tiny
from tests.runs.reading import snapshot


@pytest.fixture
def here(trained, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "model")
    shutil.copy(text, "text.jsonl")
    return tmp_path


def write(name, content):
    return lambda: Path(name).write_text(content if isinstance(content, str) else json.dumps(content))


def halve(name):
    return lambda: Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2 + 1])


def edit_config(**changes):
    return lambda: write("model/config.json", json.loads(Path("model/config.json").read_text()) | changes)()


def other_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["extra"])
    tiny.save(tiny.model(), "other")
    tokenizer.save_pretrained("model")


def someone_elses_folder():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("theirs: true")


ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(30))
CASES = {
    "missing data": (None, "--data absent.jsonl", "absent.jsonl"),
    "empty data": (write("text.jsonl", ""), "", "text.jsonl: the file is empty"),
    "cut-off data": (halve("text.jsonl"), "", "text.jsonl"),
    "wrong field": (None, "--field body", "body"),
    "unsupported model": (lambda: MixtralConfig().save_pretrained("model"), "", "Supported: llama, mistral, qwen2"),
    "cut-off weights": (halve("model/model.safetensors"), "", "model.safetensors is missing, cut off"),
    "cut-off config": (halve("model/config.json"), "", "config.json"),
    "cut-off tokenizer": (halve("model/tokenizer.json"), "", "tokenizer.json"),
    "pickled weights": (lambda: Path("model/model.safetensors").rename("model/pytorch_model.bin"), "", "Pickled"),
    "wrong shapes": (edit_config(intermediate_size=80), "", "config.json implies"),
    "unknown rope": (edit_config(rope_parameters={"rope_type": "nope"}), "", "config.json"),
    "too many tokens": (lambda: tiny.model(vocab_size=200).save_pretrained("model"), "", "embeddings for only 200"),
    "quantized model": (edit_config(quantization_config={"bits": 4}), "", "quantized"),
    "missing teacher": (None, "--teacher ./absent", "absent is not a folder"),
    "other tokenizer": (other_tokenizer, "--teacher other", "different tokenizer"),
    "DIGS without tokens": (None, "--method digs --tokens 0", "needs a budget"),
    "teacher without tokens": (None, "--teacher model --tokens 0", "--teacher is for training"),
    "another method's setting": (None, "--method cocurve --set digs.c_g=1", "digs.c_g does not apply"),
    "another protocol's setting": (None, "--set cocurve.protocol=rounds published.repair=obs", "does not apply"),
    "guards in the way": (None, "--set cocurve.protocol=published", "published.protected_layers"),
    "only own text": (None, "--own-text 1", "would leave --data unused"),
    "no curvature": (None, "--curvature model", "is not a run"),
    "refit beyond the memory": (None, "--set cocurve.refit_tokens=1T", "has room for"),
    "percent": (None, "--sparsity 30", "sparsity cannot be 30"),
    "unreachable": (None, "--sparsity 0.9999", "cannot be reached"),
    "late milestone": (None, "--milestones 0.5", "below the sparsity"),
    "too few tokens": (None, "--tokens 300", "too few"),
    "unreadable tokens": (None, "--tokens lots", "250k"),
    "ragged batch": (None, "--batch-tokens 100", "not a multiple"),
    "too long": (None, "--seq-len 4096", "2048 positions"),
    "misspelt setting": (None, "--set digs.cg=1", "Did you mean digs.c_g?"),
    "misspelt flag": (None, "--sparsty 0.3", "--sparsty"),
    "misspelt in a file": (write("s.yaml", "train:\n  lrr: 1"), "--config s.yaml", "Did you mean train.lr?"),
    "missing settings": (None, "--config s.yaml", "s.yaml"),
    "cut-off JSON": (write("ds.json", '{"bf16": '), "--ds-config ds.json", "ds.json"),
    "stage 2": (write("ds.json", {"zero_optimization": {"stage": 2}}), "--ds-config ds.json", "stage must be 3"),
    "fp16": (write("ds.json", {"fp16": {"enabled": True}}), "--ds-config ds.json", "fp16"),
    "misspelt section": (write("ds.json", {"gradient_cliping": 1}), "--ds-config ds.json", "mean gradient_clipping"),
    "misspelt ZeRO key": (write("ds.json", {"zero_optimization": {"overlap": 1}}), "--ds-config ds.json", "overlap"),
    "contradiction": (write("ds.json", {"bf16": {"enabled": True}}), "--ds-config ds.json --dtype float32", "auto"),
    "someone else's folder": (someone_elses_folder, "", "not a dsprune run"),
    "endless tokens": (None, "--tokens 1e99", "less than or equal to 1,000,000,000,000,000"),
    "endless own text": (None, "--set train.own_text_tokens=1T", "own_text_tokens cannot be 1T"),
    "too many epochs": (None, "--tokens 100M --own-text 0", "times. It can bear --tokens 11"),
    "alignment beyond the FFN": (None, "--set align=256", "no way to narrow an FFN of 88"),
    "an anchor that names itself": (write("s.yaml", "train: &a {lr: *a}"), "--config s.yaml", "names itself"),
    "an alias bomb": (write("s.yaml", ALIAS_BOMB), "--config s.yaml", "more than 20,000 values"),
    "endless settings": (None, "--config /dev/zero", "limited to 1,048,576 bytes"),
    "a setting twice": (write("s.yaml", "seed: 1\nseed: 2"), "--config s.yaml", "second time in line 2"),
    "newer settings": (write("s.yaml", "# dsprune settings, format version 2\nseed: 1"), "--config s.yaml", "newer"),
    "a file as folder": (write("run", "precious"), "", "not a dsprune run"),
}
GOOD = "prune model --sparsity 0.4 --tokens 10k --seq-len 64 --data text.jsonl --out run"


@pytest.mark.parametrize(("spoil", "words", "message"), CASES.values(), ids=CASES)
def test_one_message_and_nothing_written(here, spoil, words, message, capsys):
    if spoil:
        spoil()
    capsys.readouterr()
    before, existed = snapshot(here), Path("run").exists()
    with pytest.raises(SystemExit, match="1"):
        main(f"{GOOD} {words}".split())
    (said,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("dsprune: ")]
    assert message in said
    assert (snapshot(here), Path("run").exists()) == (before, existed)


def test_two_jobs_cannot_share_a_folder(here, capsys):
    Path("run").mkdir()
    with Path("run/.dsprune.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(SystemExit, match="1"):
            main(GOOD.split())
    assert "Another job" in capsys.readouterr().err


def test_a_replaced_model_is_not_resumed(here, capsys):
    main(GOOD.split())
    tiny.model(seed=5).save_pretrained("model")
    with pytest.raises(SystemExit, match="1"):
        main(GOOD.split())
    assert "the model has other weights now" in capsys.readouterr().err


def test_editing_the_saved_config_is_a_change_of_settings(here, capsys):
    main(GOOD.split())
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("sparsity: 0.4", "sparsity: 0.6"))
    with pytest.raises(SystemExit, match="1"):
        main(["prune", "--config", "run/config.yaml"])
    assert "sparsity was 0.4 and is now 0.6" in capsys.readouterr().err


def test_a_model_beyond_the_memory_is_refused(here, monkeypatch, capsys):
    monkeypatch.setattr("dsprune.parallel.world.memory_bytes", lambda *_: 2**19)
    with pytest.raises(SystemExit, match="1"):
        main(GOOD.split())
    assert "GiB a rank" in capsys.readouterr().err


def test_a_deepspeed_file_as_transformers_users_write_it(here):
    auto = dict.fromkeys
    config = auto(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto") | {
        "gradient_clipping": 0.5,
        "gradient_accumulation_steps": 2,
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": auto(["betas", "eps", "weight_decay"], "auto") | {"lr": 7e-4}},
        "scheduler": {
            "type": "WarmupLR",
            "params": auto(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
        },
        "zero_optimization": auto(["reduce_bucket_size", "stage3_prefetch_bucket_size"], "auto")
        | {"stage": 3, "overlap_comm": True, "sub_group_size": 1e9, "stage3_gather_16bit_weights_on_model_save": True},
        "steps_per_print": 2000,
    }
    Path("ds.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for _ in "run", "resume":
        Path("run/summary.json").unlink(missing_ok=True)
        main(f"{GOOD} --batch-tokens 256 --ds-config ds.json".split())
    saved = Path("run/config.yaml").read_text()
    assert all(line in saved for line in ("micro_batch: 2", "lr: 0.0007", "lr_decay: none", "clip: 0.5"))


def test_a_run_begins_by_comparing_its_reading_of_the_model_with_stock_transformers(here, monkeypatch, capsys):
    def misread(name):
        model = open_model(name)
        return replace(model, weights=model.weights.changed({"model.layers.1.mlp.up_proj.weight": torch.neg}))

    monkeypatch.setattr("dsprune.preparation.open_model", misread)
    with pytest.raises(SystemExit, match="1"):
        main(GOOD.split())
    assert "does not read" in capsys.readouterr().err


def test_eval_refuses_a_length_beyond_the_models(here, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["eval", "model", "--dense", "model", "--data", "text.jsonl", "--seq-len", "1T"])
    assert "2,048 positions" in capsys.readouterr().err
