"""DeepSpeed files as people have them, against DeepSpeed's own reading."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from deepspeed import DeepSpeedConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from safetensors.torch import load_file

import dsprune
from dsprune.config import parse_settings
from dsprune.models.folder import open_architecture
from dsprune.parallel.ds_config import adopt_ds_config, engine_config
from dsprune.parallel.ds_file import read_ds_config
from dsprune.parallel.team import ALONE

BATCH = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
COMMON = BATCH | {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}, "wall_clock_breakdown": False}
COMMON |= {"fp16": {"enabled": "auto", "auto_cast": False, "loss_scale": 0, "initial_scale_power": 32, "hysteresis": 2}}
BUCKETS = dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], "auto")
BUCKETS |= {"stage": 3, "overlap_comm": True}
AXOLOTL = BUCKETS | {"sub_group_size": 0, "max_live_parameters": 0, "max_reuse_distance": 0}
AXOLOTL |= {"gather_16bit_weights_on_model_save": True, "contiguous_gradients": True}
LARGE = BUCKETS | dict.fromkeys(["sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"], 1e9)
OFFLOADS = dict.fromkeys(["offload_optimizer", "offload_param"], {"device": "cpu", "pin_memory": True})  # noqa: RUF024
ADAM = {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.99], "torch_adam": True, "adam_w_mode": True}}
DECAY = {"type": "WarmupDecayLR", "params": dict.fromkeys(["warmup_max_lr", "total_num_steps"], "auto")}
FILES = {
    "axolotl": {"zero_optimization": AXOLOTL},
    "axolotl, offloading": {"zero_optimization": AXOLOTL | OFFLOADS, "zero_force_ds_cpu_optimizer": False},
    "LLaMA-Factory": {"zero_optimization": LARGE, "zero_allow_untested_optimizer": True},
    "accelerate and transformers": {"zero_optimization": LARGE | OFFLOADS, "optimizer": ADAM, "scheduler": DECAY},
    "older names": {
        "zero_optimization": LARGE | {"cpu_offload": True, "stage3_gather_fp16_weights_on_model_save": True}
    },
    "what is off or unknown": {
        "zero_optimization": LARGE | {"offload_param": None},
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512},
        "dataloader_drop_last": True,
        "_comment": "nvme",
    },
}


def settings_with(path, **more):
    return parse_settings({"model": "-", "out": "-", "sparsity": 0.3, "ds_config": path} | more)


@pytest.mark.parametrize("name", FILES)
def test_the_engine_gets_what_deepspeed_reads_in_a_usual_file(trained, tmp_path, name):
    (path := tmp_path / "ds.json").write_text(json.dumps(COMMON | FILES[name]))
    sizes = {"seq_len": 8, "batch_tokens": 16, "micro_batch": 2, "dtype": "float32"}
    settings = adopt_ds_config(settings_with(path, **sizes), 8, 1)
    world = SimpleNamespace(tensor=ALONE, data=ALONE, device=torch.device("cpu"))
    ours = DeepSpeedConfig(engine_config(settings, open_architecture(str(trained)), world)).zero_config
    theirs = DeepSpeedZeroConfig(**FILES[name]["zero_optimization"])
    given = theirs.model_fields_set - {"cpu_offload"}
    assert ours.model_dump(include=given) == theirs.model_dump(include=given)


def test_each_alias_means_the_same_as_its_setting(tmp_path):
    aliases = {name: field.alias for name, field in DeepSpeedZeroConfig.model_fields.items() if field.alias}
    (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": dict.fromkeys(aliases, 0)}))
    assert read_ds_config(path) == {f"zero_optimization.{alias}": 0 for alias in aliases.values()}


def test_axolotls_file_with_nulls_trains_the_same_model(trained, text, tmp_path):
    nulls = dict.fromkeys(["gradient_clipping", "train_batch_size", "optimizer", "scheduler", "wandb"])
    (path := tmp_path / "ds.json").write_text(json.dumps(COMMON | FILES["axolotl"] | nulls))
    job = {"data": text, "own_text": 0, "method": "digs", "sparsity": 0.3, "seq_len": 32, "batch_tokens": 64}
    job |= {"tokens": 20 * 64, "dtype": "float32", "train.validation_tokens": 256}
    for name, file in ("theirs", path), ("ours", None):
        dsprune.prune(trained, out=tmp_path / name, ds_config=file, **job)
    weights = (load_file(tmp_path / name / "model/model.safetensors") for name in ("theirs", "ours"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_comments_and_an_editors_habits_change_nothing(tmp_path, encoding, newline):
    text = '{\n // by hand\n "gradient_clipping": "0.5",\n "bfloat16": {"enabled": "true",},\n}\n'
    (path := tmp_path / "ds.json").write_text(text, encoding, newline=newline)
    settings = adopt_ds_config(settings_with(path), 8, 1)
    assert (settings.train.clip, settings.dtype) == (0.5, "bfloat16")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "one JSON object"),
        ("[1]", "one JSON object"),
        ("[" * 100_000, "recursion"),
        ("{" + " " * 2**18 + "}", "limit of 256 KiB"),
        ('{"hidden_size": 8}', "none of the DeepSpeed settings"),
        ('{"gradient_accumulation_steps": -2}', "positive whole number"),
        ('{"bf16": true}', "bf16 must be an object"),
        ('{"bf16": {"enabled": "maybe"}}', "bf16.enabled must be true or false"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', "gradient_clipping is given twice"),
        ('{"zero_optimization": {"max_reuse_distance": 0, "stage3_max_reuse_distance": 1}}', "given twice"),
        ('{"tensor_parallel": {"autotp_size": 2}}', "tensor_parallel is not"),
        ('{"scheduler": {"type": []}}', "scheduler must be"),
        ('{"comet": {"enabled": true}}', "pip install comet_ml"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_files_are_named(tmp_path, monkeypatch, text, complaint):
    monkeypatch.setitem(sys.modules, "comet_ml", None)
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(dsprune.UserError, match=f"ds.json.*{complaint}"):
        read_ds_config(path)
