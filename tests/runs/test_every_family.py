"""One run of each family through every stage, alone and under tensor parallelism."""

import json

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from dsprune.models.families import FAMILIES
from tests import ranks
from tests.every_family import job_for
from tests.launch import STRICT
from tests.runs.prune_each import prune_each
from tests.runs.reading import scalars


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    (folder / "strict.json").write_text(json.dumps({"zero_optimization": STRICT}))
    layouts = {1: [], 2: []}
    for number, family in enumerate(FAMILIES):
        job = job_for(family, folder, text) | {"ds_config": str(folder / "strict.json")}
        for tp, jobs in layouts.items():
            by_tokens = {"runtime.sequence_parallel": tp > 1 and number % 2 == 1}
            jobs.append(job | by_tokens | {"tp": tp, "out": str(folder / f"{family}-{tp}")})
    by_rows = {"out": str(folder / "qwen2_5_vl-by-rows")}  # so that at times only one rank has an image
    layouts[2].append(layouts[1][list(FAMILIES).index("qwen2_5_vl")] | by_rows)
    with ranks.Ranks(1, folder / "alone.log", prune_each, layouts[1]) as alone:
        ranks.run(2, folder / "split.log", prune_each, layouts[2])
        assert alone.statuses() == [0], alone.log.read_text()[-6000:]
    return folder


@pytest.mark.parametrize(("family", "layout"), [*((family, 2) for family in FAMILIES), ("qwen2_5_vl", "by-rows")])
def test_two_ranks_equal_one_process(runs, family, layout):
    alone, split = runs / f"{family}-1", runs / f"{family}-{layout}"
    summary = json.loads((alone / "summary.json").read_text())
    assert (len(summary["layers"]), summary["hidden_size"]) == (2, 40)
    assert summary["sparsity"] == pytest.approx(0.7, abs=0.005)
    ours, theirs = scalars(split), scalars(alone)
    for curve in "train/loss", "train/grad_norm", "gates/distill_grad_norm", "gates/sparsity", "held_out/kl":
        assert ours[curve] == pytest.approx(theirs[curve], rel=5e-3, abs=1e-6), curve
    weights = [load_file(run / "model" / "model.safetensors") for run in (split, alone)]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_has_speeds_and_samples(runs, family):
    page = dsprune.write_report(runs / f"{family}-1").read_text()
    assert all(part in page for part in ("Decode tokens/s", "Samples", "FFN channels", "Gates at the cut"))
