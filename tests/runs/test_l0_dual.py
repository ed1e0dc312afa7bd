import json

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from tests.runs.reading import block_weights, load, rewind, scalars


@pytest.fixture(scope="module")
def job(trained, text):
    sizes = {"sparsity": 0.5, "tokens": 120 * 256, "seq_len": 64, "batch_tokens": 256, "checkpoint_every": 50}
    return {"model": trained, "data": text, "own_text": 0, "method": "l0-dual", **sizes}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    dsprune.prune(out=(folder := tmp_path_factory.mktemp("l0")), **job)
    return folder


def test_the_gates_reach_the_target(run, trained):
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["method"], summary["stalled"]) == ("l0-dual", False)
    assert summary["gate_sparsity_at_cut"] == pytest.approx(0.5, abs=0.15)
    assert 1 - block_weights(load(run / "model")) / block_weights(load(trained)) == pytest.approx(0.5, abs=0.005)


def test_a_resumed_run_ends_with_the_same_weights(run, job, tmp_path):
    rewind(run, copy := tmp_path / "copy", 50)
    assert dsprune.prune(out=copy, **job)["resumed_from_step"] == 50
    torch.testing.assert_close(*(load_file(each / "model/model.safetensors") for each in (run, copy)), atol=0, rtol=0)


def test_the_variants_bound_what_they_name(run, job, tmp_path):
    plain = scalars(run)
    cap, clip = (max(plain[name].values()) / 10 for name in ("gates/lambda_2", "gates/grad_norm"))
    dsprune.prune(out=tmp_path, l0={"cap": cap, "clip": clip}, **job)
    curves = scalars(tmp_path)
    assert max(abs(value) for at in "12" for value in curves[f"gates/lambda_{at}"].values()) == pytest.approx(cap)
    assert max(curves["gates/grad_norm"].values()) == pytest.approx(clip)


@pytest.mark.parametrize(
    "given",
    [{"digs.c_g": 0.1}, {"cocurve.step": 0.1}, {"method": "digs", "l0.cap": 5}, {"method": "cocurve", "l0.lr": 1}],
)
def test_settings_of_another_method_are_refused(given, job, tmp_path):
    with pytest.raises(dsprune.UserError, match=f"{[*given][-1]} does not apply"):
        dsprune.prune(out=tmp_path, **job | given)
