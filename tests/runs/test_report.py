import json
import shutil
from html.parser import HTMLParser

import pytest
import torch
from transformers import AutoTokenizer

import dsprune
from dsprune.cli import main
from dsprune.distill.monitor import Monitor
from dsprune.report import plots
from dsprune.report.curves import read_curves
from dsprune.reporting import _view
from dsprune.run_folder import RunFolder
from tests.runs.reading import load, rewind, scalars

pytestmark = pytest.mark.reports
HOSTILE = '<img src=x onerror="alert(1)">$\\x$ {{7*7}}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def runs(trained, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    job = {"data": text, "own_text": 0, "sparsity": 0.4, "seq_len": 64, "dtype": "float32"}
    short = {"method": "digs", "tokens": 24 * 256, "batch_tokens": 256, "checkpoint_every": 5}
    for name, settings in {
        "healthy": short | {"method": "cocurve+digs", "tokens": 160 * 256, "checkpoint_every": 1000},
        "stalled": short | {"digs.c_g": 1e-9, "runtime.keep_checkpoints": 9},
        "hasty": short | {"digs.c_g": 10, "digs.prune_share": 0.9},
        "published": {"published.route": "backward", "published.protected_layers": 0, "cocurve.curvature_tokens": 512},
    }.items():
        dsprune.prune(trained, out=folder / name, **job | settings)
    return folder


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("healthy", ["Healthy", "Gates at the cut", "KL of removing one FFN channel", "λ", "Training loss"]),
        ("stalled", ["It stalled", "below the noise"]),
        ("hasty", ["It cut undecided gates"]),
        ("published", ["Healthy", "no gates to stall", "Fisher matrix"]),
    ],
)
def test_a_run_ends_with_its_page(runs, name, phrases):
    page, summary = Page(runs / name / "report.html"), json.loads((runs / name / "summary.json").read_text())
    for phrase in *phrases, f"{summary['kl']:.3f}", f"→ {summary['perplexity']:.1f}", "Decode tokens/s":
        assert phrase in page.text
    assert ("Healthy" in page.text) == ("Healthy" in phrases)
    assert str(runs.parent) not in page.text


def test_the_samples_are_what_transformers_writes(runs, trained, monkeypatch, tmp_path):
    monkeypatch.setattr("dsprune.report.showcase.fast_dtype", lambda device: "float32")
    shutil.copytree(runs / "healthy", copy := tmp_path / "copy", ignore=shutil.ignore_patterns("showcase.json"))
    page, tokenizer = Page(dsprune.write_report(copy)), AutoTokenizer.from_pretrained(trained)
    for sample in json.loads((copy / "showcase.json").read_text())["samples"]:
        ids = torch.tensor([tokenizer.encode(sample["prompt"])])
        for role, folder in ("dense", trained), ("pruned", copy / "model"):
            written = load(folder).generate(ids, max_new_tokens=40, do_sample=False)[0, ids.shape[1] :]
            assert sample[role] == tokenizer.decode(written, skip_special_tokens=True)
            assert sample[role] in page.text


def test_the_layers_are_drawn_as_the_model_has_them(runs):
    drawn = next(plots.kept_by_layer([_view(RunFolder(runs / "healthy"), "", False)])).figure.axes[0].patches[0]
    widths = [layer.mlp.up_proj.out_features for layer in load(runs / "healthy/model").model.layers]
    assert 88 * drawn.get_data().values == pytest.approx(widths)


def test_names_and_samples_stay_text_and_nothing_is_loaded(runs, tmp_path):
    shutil.copytree(runs / "healthy", copy := tmp_path / HOSTILE)
    showcase = json.loads((copy / "showcase.json").read_text())
    showcase["samples"][0]["pruned"] = "</td><script>alert(2)</script>"
    (copy / "showcase.json").write_text(json.dumps(showcase))
    main(["report", str(copy), str(runs / "stalled"), str(runs / "published"), "--out", str(tmp_path / "all.html")])
    page = Page(tmp_path / "all.html")
    assert all(each in page.text for each in (HOSTILE, "</td><script>alert(2)</script>", "It stalled", "Fisher"))
    for tag, attributes in page.tags:
        assert tag not in ("script", "link", "a", "iframe")
        assert attributes.get("src", "data:").startswith("data:")
        assert not any(name.startswith("on") for name in attributes)


def test_a_run_in_progress_is_shown_and_its_page_is_replaced_at_the_end(runs, tmp_path):
    rewind(runs / "stalled", copy := tmp_path / "copy", 10)
    monitor = Monitor(copy / "tensorboard", 10, 0, 1, active=True)  # as a job does that resumes there
    monitor.close()
    page = Page(dsprune.write_report(copy))
    assert all(each in page.text for each in ("Not finished, and stalling", "2.56k of", "at the last checkpoint"))
    main(["prune", "--config", str(copy / "config.yaml"), "--out", str(copy)])
    assert "It stalled" in Page(copy / "report.html").text
    curves = {name: dict(zip(*curve, strict=True)) for name, curve in read_curves(copy / "tensorboard").items()}
    assert curves == scalars(copy)


def test_a_run_that_has_only_been_validated_is_shown(runs, tmp_path):
    rewind(runs / "healthy", copy := tmp_path / "copy", 0)
    monitor = Monitor(copy / "tensorboard", -1, 0, 1, active=True)
    monitor.record(0, {"held_out/kl": 0.5})
    monitor.close()
    assert "no training steps so far" in Page(dsprune.write_report(copy)).text


def test_a_record_that_is_cut_off_ends_the_curves(runs, tmp_path):
    (events,) = (runs / "hasty/tensorboard").iterdir()
    (tmp_path / events.name).write_bytes(events.read_bytes()[:-120])
    steps = read_curves(tmp_path)["train/loss"].steps.tolist()
    assert steps == list(range(1, 24))


def test_without_the_dense_model_the_rest_is_shown(runs, tmp_path):
    shutil.copytree(runs / "hasty", copy := tmp_path / "copy", ignore=shutil.ignore_patterns("showcase.json"))
    record = json.loads((copy / "run.json").read_text())
    record["settings"]["model"] = str(tmp_path / "gone")
    (copy / "run.json").write_text(json.dumps(record))
    assert "The dense model is not at hand" in Page(dsprune.write_report(copy)).text


def test_bad_input_is_refused(runs, tmp_path):
    with pytest.raises(dsprune.UserError, match="not the folder of a run"):
        dsprune.write_report(tmp_path)
    with pytest.raises(dsprune.UserError, match=r"an \.html file"):
        dsprune.write_report(runs / "hasty", out=runs / "hasty/summary.json")


def test_the_released_speeds_are_shown_without_a_spread(released):
    stored = json.loads((released / "finished" / "showcase.json").read_text())
    ratio = stored["pruned"]["decode_tokens_per_second"] / stored["dense"]["decode_tokens_per_second"]
    assert f"{ratio:.2f}×, spread unknown" in Page(dsprune.write_report(released / "finished")).text
