"""Vision-language models, against stock transformers on the same images."""

import json

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForImageTextToText

import dsprune
from dsprune.cli import main
from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.curvature import measure
from dsprune.cocurve.streaming import StreamedModel
from dsprune.data import Corpus, Imaging, prepare
from dsprune.distill.checkpoint import Checkpoint
from dsprune.distill.pair import decode, micro_batches
from dsprune.models.folder import open_model
from dsprune.models.tokenizer import open_tokenizer
from dsprune.models.tower import Tower, see
from dsprune.parallel.world import join_world
from dsprune.units.layout import Units
from tests import tiny, tiny_vision

CPU = torch.device("cpu")
QUICK = {"seq_len": 160, "dtype": "float32", "own_text": 0, "train.validation_tokens": 320}
CALIBRATION = {"cocurve": {"step": 1, "refit_tokens": 4000}}


@pytest.fixture(scope="module", params=tiny_vision.FAMILIES)
def folder(request, tmp_path_factory):
    return tiny_vision.save(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_vision.conversations(tmp_path_factory.mktemp("pictures"), 100)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny_vision.conversations(tmp_path_factory.mktemp("few"), 8, seed=1)


@pytest.fixture(scope="module")
def run(folder, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    options = QUICK | CALIBRATION | {"own_text": 0.1, "train.own_text_tokens": 320, "batch_tokens": 160}
    dsprune.prune(folder, data=data, out=out, sparsity=0.3, hidden_size=40, tokens=3200, **options)
    return out


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)


def stock_conversations(folder, path):
    """The stock model's inputs for each conversation, and the number of tokens in its prompt."""
    for record in map(json.loads, path.read_text().splitlines()):
        images = [Image.open(path.parent / name) for name in record.get("images", [])]
        question, answer = (turn["content"].replace("<image>", "") for turn in record["messages"])
        parts = [{"type": "image"}] * len(images) + [{"type": "text", "text": question}]
        turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
        prompt = tiny_vision.stock_inputs(folder, turns[:1], images, prompt=True)
        yield tiny_vision.stock_inputs(folder, turns, images), prompt["input_ids"].shape[1]


def rows_of(folder, path, out, seq_len=256):
    prepare([str(path)], open_tokenizer(str(folder)), out, field=None, tokens=1, imaging=Imaging.of(folder, None, 0))
    return Corpus(out).sample(seq_len, 10**4)


@torch.no_grad()
def test_packed_rows_give_the_stock_logits_with_multimodal_positions(folder, few, tmp_path):
    rows, source, stock = rows_of(folder, few, tmp_path / "data"), open_model(str(folder)), load(folder)
    (part,) = micro_batches(rows, slice(None), len(rows), 1, CPU)
    model = source.load_within(10**9, torch.float32, CPU)
    ours = model.lm_head(decode(model, part, *see(part.images, Tower(source, torch.float32, CPU)))).flatten(0, 1)
    assert (rows.position_ids == 0).sum() == 8 > len(rows)
    ids = rows.input_ids.flatten()
    for inputs, _ in stock_conversations(folder, few):
        own, expected = inputs["input_ids"][0, :-1], stock(**inputs).logits[0, :-1]
        starts = (ids.unfold(0, len(own), 1) == own).all(1).nonzero().flatten()
        assert min((ours[start : start + len(own)] - expected).abs().max() for start in starts) < 5e-5


@torch.no_grad()
def test_the_reported_kl_is_that_of_the_stock_models_on_the_responses(folder, run, few):
    models, sums = (load(run / "model"), load(folder)), torch.zeros(2)
    for inputs, prompt in stock_conversations(folder, few):
        log_q, log_p = (model(**inputs).logits[0, prompt - 1 : -2].log_softmax(-1) for model in models)
        sums += torch.tensor([F.kl_div(log_q, log_p, log_target=True, reduction="sum"), len(log_q)])
    result = dsprune.evaluate(run, data=few, dtype="float32")
    assert result["scored_tokens"] == sums[1]
    assert result["kl"] == pytest.approx((sums[0] / sums[1]).item(), rel=1e-3)


def test_the_export_keeps_its_tower_and_processor_and_generates_from_an_image(folder, run):
    dense, pruned = open_model(str(folder)), open_model(str(run / "model"))
    for name in set(dense.architecture.tower_names) - dense.architecture.family.vision.exits.keys():
        assert torch.equal(pruned.weights[name], dense.weights[name])
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    model, options = load(run / "model"), {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    inputs = (
        tiny_vision.stock_inputs(run / "model", turns, [tiny_vision.drawing(n, (40, 40))[0]], prompt=True)
        for n in (0, 1)
    )
    first, second = (model.generate(**each, **options).logits[0] for each in inputs)
    assert (first - second).abs().max() > 1e-2


def test_the_tower_runs_once_for_a_teacher_and_its_narrower_student(folder, run, few, tmp_path, monkeypatch):
    (part,) = micro_batches(rows := rows_of(folder, few, tmp_path / "data"), slice(None), len(rows), 1, CPU)
    towers, seen, trunk = (
        [Tower(open_model(str(each)), torch.float32, CPU) for each in (run / "model", folder)],
        [],
        Tower.trunk,
    )
    monkeypatch.setattr(Tower, "trunk", lambda tower, pictures: seen.extend(pictures) or trunk(tower, pictures))
    student, teacher = see(part.images, *towers)
    see(part.images, towers[0])
    assert len(seen) == len(part.images.pictures)
    assert (student.shape[1], teacher.shape[1]) == (40, 48)


@pytest.mark.parametrize("method", ["cocurve", "digs"])
def test_tower_channels_that_do_nothing_go_first(folder, data, tmp_path, method):
    model, vision = load(folder), open_model(str(folder)).architecture.family.vision
    idle = torch.arange(52) % 2 == 0
    for block in model.get_submodule(vision.layers):
        block.get_submodule(vision.output).weight.data *= torch.where(idle, 0, 3)
    copy = tiny_vision.save(model.config.model_type, tmp_path / "idle")
    model.save_pretrained(copy)
    options = CALIBRATION if method == "cocurve" else {"tokens": 40 * 160, "batch_tokens": 160, "digs.gate_lr": 0.25}
    summary = dsprune.prune(
        copy,
        data=data,
        out=tmp_path / "run",
        sparsity=0.15,
        method=method,
        images={"prune_tower": True},
        **QUICK | options,
    )
    assert summary["sparsity"] == pytest.approx(0.15, abs=0.005)
    if method == "cocurve":
        blocks = load(tmp_path / "run" / "model").get_submodule(vision.layers)
        assert all(block.get_submodule(vision.output).weight.any(0).all() for block in blocks)
    else:  # in so few steps a random model's gates only begin to part
        last = Checkpoint.open(next(tmp_path.glob("run/checkpoints/*-prune-end")))
        logits = torch.stack(Units(last.student.model.architecture).vision(last.unit_tensors["logits"]))
        assert (logits[:, ~idle] > logits[:, idle].max() + 0.01).float().mean() > 2 / 3


def test_the_saliency_of_the_stream_and_the_tower_is_that_of_stock_transformers(folder, tmp_path):
    path, source = tiny_vision.conversations(tmp_path, 2, seed=2), open_model(str(folder))
    rows = rows_of(folder, path, tmp_path / "data", seq_len=110)[:1]
    calibration, units = Calibration.share(rows, join_world(), 1, seeds=[0]), Units(source.architecture)
    device = calibration.world.device
    alone, _ = measure(StreamedModel(source, torch.float32, device, 256), calibration, tmp_path / "spill", True, True)

    model, family, length = load(folder).to(device), source.architecture.family, int(rows.lengths[0])
    inputs = next(
        each
        for each, _ in stock_conversations(folder, path)
        if torch.equal(each["input_ids"][0, :length], rows.input_ids[0, :length])
    )
    stream = torch.ones(*inputs["input_ids"].shape, 48, device=device, requires_grad=True)
    channels = torch.ones(2, 52, device=device, requires_grad=True)
    for name, module in model.get_submodule(family.decoder).named_modules():
        if name.endswith("norm"):
            module.register_forward_pre_hook(lambda _, given: given[0] * stream)
    for block, mask in zip(model.get_submodule(family.vision.layers), channels, strict=True):
        block.get_submodule(family.vision.output).register_forward_pre_hook(lambda _, given, mask=mask: given[0] * mask)
    scored = calibration.parts[0].scored
    logits = model(**{key: value.to(device) for key, value in inputs.items()}).logits[0, scored]
    labels = (logits.softmax(-1).cumsum(-1) < calibration.draws[0][scored, None]).sum(-1)
    grads = [
        each.cpu().square() / 2 / len(scored)
        for each in torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), [stream, channels])
    ]
    torch.testing.assert_close(units.width(alone), grads[0].sum((0, 1)), rtol=2e-3, atol=1e-9)
    torch.testing.assert_close(torch.stack(units.vision(alone)), grads[1], rtol=2e-3, atol=1e-7)


def test_packed_images_are_used_only_at_their_own_cap(folder, data, tmp_path, capsys):
    main(f"data pack {data} --tokenizer {folder} --out {tmp_path}/packed --max-pixels 256 --workers 1".split())
    main(f"data inspect {data} --tokenizer {folder}".split())
    assert "What is it?" in capsys.readouterr().out
    with pytest.raises(dsprune.UserError, match="packed"):
        dsprune.prune(folder, data=tmp_path / "packed", out=tmp_path / "run", sparsity=0.3, images={"max_pixels": 9999})


def test_a_model_that_sees_is_not_pruned_on_text_alone_unasked(folder, text, data, tmp_path):
    with pytest.raises(dsprune.UserError, match="none of the run's first rows"):
        dsprune.prune(folder, data=[text, data], data_weights=[999, 1], out=tmp_path / "run", sparsity=0.3)
    for model, files in (folder, text), (folder, []), (tiny.save(tiny.model("gemma3"), tmp_path / "gemma"), text):
        with pytest.raises(dsprune.UserError, match=r"takes images.*images\.text_only=true"):
            dsprune.prune(model, data=files, out=tmp_path / "run", sparsity=0.3)
        assert not (tmp_path / "run").exists()


def test_the_exports_processor_shows_images_as_they_were_scored(folder, data, tmp_path):
    dsprune.prune(folder, data=data, out=tmp_path, sparsity=0.3, images={"max_pixels": 500}, **QUICK | CALIBRATION)
    imaging, image = Imaging.of(folder, 500, 0), tiny_vision.drawing(0, (70, 70))[0]
    scored = imaging.inputs(image)["pixel_values"]
    pruned, dense = (imaging.stock().from_pretrained(each) for each in (tmp_path / "model", folder))
    assert torch.equal(pruned([image], return_tensors="pt")["pixel_values"], scored)
    assert dense([image], return_tensors="pt")["pixel_values"].numel() > scored.numel()
