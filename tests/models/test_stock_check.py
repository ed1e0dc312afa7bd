"""The guard is silent for models that are read rightly, and names what differs for those that are not."""

from dataclasses import replace

import pytest
import torch

from dsprune.errors import UserError
from dsprune.models.architecture import Architecture
from dsprune.models.families import FAMILIES
from dsprune.models.folder import open_model
from dsprune.stock_check import check_against_stock
from tests import tiny
from tests.every_family import save_any
from tests.models.folders import CPU, edit_json, edit_tensors, pruned


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_raises_an_alarm_in_bfloat16(family, tmp_path, capfd):
    folder = save_any(family, tmp_path)
    edit_tensors(
        folder, lambda stored: {key: each if "norm" in key else each.bfloat16() for key, each in stored.items()}
    )
    capfd.readouterr()
    state = torch.get_rng_state()
    check_against_stock(str(folder), open_model(str(folder)), CPU)
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), state)


def test_code_in_the_folder_is_not_run(tmp_path, capsys):
    out = pruned(tiny.save(tiny.model(), tmp_path / "source"), tmp_path / "out", uniform=False)
    (out / "modeling_sliced.py").write_text("raise SystemExit('the folder ran')")
    check_against_stock(str(out), open_model(str(out)), CPU)
    assert not capsys.readouterr().out


def test_a_misread_weight_is_noticed(tmp_path):
    model = open_model(name := str(tiny.save(tiny.model(), tmp_path)))
    wrong = model.weights.changed({"model.layers.2.mlp.up_proj.weight": lambda part: 1.1 * part})
    with pytest.raises(UserError, match="the logits differ"):
        check_against_stock(name, replace(model, weights=wrong), CPU)


def test_a_misread_window_is_noticed_however_long_it_is(tmp_path):
    folder = tiny.save(tiny.model("mistral", sliding_window=4096), tmp_path)
    all_sliding = Architecture(open_model(str(folder)).architecture.config)
    edit_json(folder / "config.json", layer_types=["full_attention"] * 3)
    with pytest.raises(UserError, match=r"model_type is ministral there and mistral here.*the logits differ"):
        check_against_stock(str(folder), replace(open_model(str(folder)), architecture=all_sliding), CPU)
