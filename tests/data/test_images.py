"""Conversations with images, compared with what the stock processors make of them."""

import base64
import gzip
import io
import json
import struct
import zlib
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from dsprune.data import Batch, Corpus, Imaging, gallery, inspect, pack, prepare
from dsprune.data.decoding import decode
from dsprune.data.encoding import Encoder
from dsprune.data.writing import Dialogue, Script
from dsprune.errors import UserError
from tests import tiny, tiny_vision
from tests.data.helpers import CHAT, conversations_in, jsonl, parquet, tar, turns, write
from tests.tiny_vision import FAMILIES, TILE, drawing, stock_inputs

IMAGE = {"type": "image"}
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: tiny_vision.save(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture
def prepared(models, tmp_path):
    def prepared(*sources, family="idefics3", cap=None, most_bad=0.01, run="run", words=None, field=None, **options):
        imaging = Imaging.of(models[family], cap, most_bad)
        words = words or tiny_vision.tokenizer(family)
        prepare(list(map(str, sources)), words, tmp_path / run, field=field, tokens=100, imaging=imaging, **options)
        return Corpus(tmp_path / run)

    return prepared


def text(words):
    return {"type": "text", "text": words}


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def png(seed):
    return encoded(drawing(seed)[0])


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def everything(corpus, seq_len=512):
    return corpus.sample(seq_len, 10**6)


def an_epoch(corpus, seq_len=128):
    stream = corpus.stream(seq_len, 0)
    return stream.read(range(stream.rows_per_epoch))


def separated(batch):
    """The ids, labels and pictures of each conversation, in order of the ids."""
    found, left = [], [list(row) for row in batch.pictures]
    for row, start, stop in conversations_in(batch):
        pictures, places = [], int(batch.image_mask[row, start:stop].sum())
        while sum(picture.tokens for picture in pictures) < places:
            pictures.append(left[row].pop(0))
        assert sum(picture.tokens for picture in pictures) == places
        found.append((batch.input_ids[row, start:stop].tolist(), batch.labels[row, start:stop], pictures))
    assert not any(left)
    return sorted(found, key=lambda each: each[0])


def joined(pictures):
    inputs = [picture.inputs() for picture in pictures]
    dimension = int("pixel_attention_mask" in inputs[0])
    return {name: torch.cat([each[name] for each in inputs], dimension) for name in inputs[0]}


def assert_stock(batch, folder, expected, **options):
    wanted = [stock_inputs(folder, messages, images, **options) for messages, images in expected]
    wanted.sort(key=lambda inputs: inputs["input_ids"][0].tolist())
    for (ids, _, pictures), stock in zip(separated(batch), wanted, strict=True):
        assert ids == stock["input_ids"][0].tolist()
        assert bool(pictures) == ("pixel_values" in stock)
        for name, tensor in joined(pictures).items() if pictures else ():
            assert torch.equal(tensor, stock[name].to(tensor.dtype))


def pixels_in(batch):
    return [picture.inputs()["pixel_values"].numpy().tobytes() for row in batch.pictures for picture in row]


@pytest.mark.parametrize(
    ("family", "cap", "options"),
    [
        ("idefics3", None, {"do_image_splitting": False}),
        ("idefics3", (2 * TILE) ** 2 - 1, {"do_image_splitting": False}),
        ("idefics3", (3 * TILE) ** 2 + 9, {"size": {"longest_edge": 3 * TILE}}),
        ("idefics3", 10**8, {"do_image_splitting": True}),
        ("qwen2_5_vl", None, {}),
        ("qwen2_5_vl", 600, {"size": {"shortest_edge": 256, "longest_edge": 600}}),
    ],
)
def test_tokens_and_pixels_are_the_stock_processors(tmp_path, models, prepared, family, cap, options):
    images = [noise(*size) for size in [(1, 1), (3, 2), (33, 97), (200, 67), (64, 64), (129, 31), (20, 21)]]
    expected = [(turns([IMAGE, text(f"Q{at}")], "A"), [image]) for at, image in enumerate(images)]
    expected += [(turns([text("a"), IMAGE, text("b"), IMAGE], "c", [IMAGE], "d"), images[2:5]), (turns("e", "f"), [])]
    write(tmp_path, {f"{image.width}.png": encoded(image) for image in images})
    records = [{"messages": messages, "images": [f"{i.width}.png" for i in shown]} for messages, shown in expected]
    corpus = prepared(*write(tmp_path, {"a.jsonl": jsonl(records)}), family=family, cap=cap)
    assert corpus.has_images
    assert_stock(everything(corpus, 1024), models[family], expected, **options)


@every_family
def test_rows_give_the_stock_models_logits_and_score_only_responses(tmp_path, models, prepared, family):
    messages, images = turns([text("a"), IMAGE], "It is.", [IMAGE], "7"), [noise(50, 20), noise(17, 40)]
    write(tmp_path, {"0.png": encoded(images[0]), "1.png": encoded(images[1])})
    records = [{"messages": messages, "images": ["0.png", "1.png"]}, {"text": "word " * 20}]
    rows = an_epoch(prepared(*write(tmp_path, {"a.jsonl": jsonl(records)}), family=family), 256)
    row = rows[rows.image_mask.any(1)]
    scored = tiny_vision.tokenizer(family).decode(row.labels[row.loss_mask])
    assert scored == {"idefics3": " It is.<end_of_utterance> 7<end_of_utterance>"}.get(
        family, "It is.<|im_end|>7<|im_end|>"
    )
    model = AutoModelForImageTextToText.from_pretrained(models[family])
    stock = stock_inputs(models[family], messages, images)
    length = row.lengths[0]
    assert torch.equal(row.image_mask[:, :length], stock["input_ids"] == model.config.image_token_id)
    ours = stock | joined(row.pictures[0]) | {"input_ids": row.input_ids[:, :length]}
    assert torch.equal(model(**ours).logits, model(**stock).logits)
    if family == "qwen2_5_vl":
        assert [list(picture.grid) for picture in row.pictures[0]] == (stock["image_grid_thw"][:, 1:] // 2).tolist()


NUMBERS = range(4)
CAPTION = "Describe this image."


def lines(record):
    return {"d/a.jsonl": jsonl(map(record, NUMBERS))} | {f"d/i/{at}.png": png(at) for at in NUMBERS}


def asked(part):
    return lines(lambda at: {"messages": turns([part(at), text(CAPTION)], f"A{at}")})


def samples(members):
    content = tar({f"s/{at}.{name}": data for at in NUMBERS for name, data in members(at).items()})
    return {"a.tar": content}


def dumped(value):
    return json.dumps(value).encode()


def sharegpt(at, question=f"<image>{CAPTION}"):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": f"A{at}"}]


def uri(at):
    return "data:image/png;base64," + base64.b64encode(png(at)).decode()


STRUCTS = [{"bytes": png(at), "path": "elsewhere.png"} for at in NUMBERS]
FORMS = {
    "llava": lines(lambda at: {"conversations": sharegpt(at), "image": f"i/{at}.png"}),
    "no marker": lines(lambda at: {"conversations": sharegpt(at, CAPTION), "images": [f".\\i\\{at}.png"]}),
    "prompt": lines(lambda at: {"prompt": CAPTION, "completion": f"A{at}", "image_path": f"../d/i/{at}.png"}),
    "caption": lines(lambda at: {"caption": f"A{at}", "image": f"i/{at}.png"}),
    "in a message": lines(lambda at: {"messages": [turns(CAPTION)[0] | {"images": [uri(at)]}, sharegpt(at)[1]]}),
    "image part": asked(lambda at: IMAGE | {"image": f"i/{at}.png"}),
    "path part": asked(lambda at: IMAGE | {"path": f"i/{at}.png"}),
    "url part": asked(lambda at: IMAGE | {"url": f"i/{at}.png"}),
    "image_url": asked(lambda at: {"type": "image_url", "image_url": {"url": uri(at), "detail": "low"}}),
    "txt": samples(lambda at: {"png": png(at), "txt": f"A{at}\n".encode(), "json": b'{"url": "x", "caption": "B"}'}),
    "json caption": samples(lambda at: {"json": dumped({"caption": f"A{at}"}), "PNG": png(at)}),
    "json list": samples(
        lambda at: {"webp": encoded(drawing(at)[0], "WEBP", lossless=True), "json": dumped(sharegpt(at))}
    ),
    "json over txt": samples(
        lambda at: {"png": png(at), "txt": b"B", "json": dumped({"conversations": sharegpt(at), "image": "old.jpg"})}
    ),
    "named member": samples(
        lambda at: {"a.png": png(9), "b.png": png(at), "json": dumped({"messages": sharegpt(at), "image": "b.png"})}
    ),
    "tgz": {"a.tgz": gzip.compress(samples(lambda at: {"png": png(at), "txt": f"A{at}".encode()})["a.tar"])},
    "parquet": {"a.parquet": parquet(image=STRUCTS, conversations=list(map(sharegpt, NUMBERS)))},
    "cauldron": {
        "a.parquet": parquet(
            images=[[each] for each in STRUCTS], texts=[[{"user": CAPTION, "assistant": f"A{at}"}] for at in NUMBERS]
        )
    },
}


@pytest.fixture(scope="module")
def described(models):
    wanted = [
        stock_inputs(models["idefics3"], turns([IMAGE, text(CAPTION)], f"A{n}"), [drawing(n)[0]]) for n in NUMBERS
    ]
    return [(each["input_ids"][0].tolist(), each["pixel_values"].tolist()) for each in wanted]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, prepared, described, monkeypatch, form):
    monkeypatch.setattr(gallery, "MAX_COPIED_BYTES", len(png(0)))  # the rest are read in place where they can be
    found = separated(everything(prepared(write(tmp_path, FORMS[form])[0])))
    assert [(ids, joined(pictures)["pixel_values"].tolist()) for ids, _, pictures in found] == described


def test_a_samples_images_go_in_order_of_number_among_text_samples(tmp_path, models, prepared):
    members = {f"a.{at}.png": png(at) for at in (10, 2, 1)} | {"a.json": dumped(turns("<image>x<image><image>", "y"))}
    members |= {"b.json": dumped(turns("p", "q")), "c.json": dumped({"messages": turns("r", "s")})}
    expected = [(turns([IMAGE, text("x"), IMAGE, IMAGE], "y"), [drawing(at)[0] for at in (1, 2, 10)])]
    expected += [(turns("p", "q"), []), (turns("r", "s"), [])]
    assert_stock(everything(prepared(*write(tmp_path, {"a.tar": tar(members)}))), models["idefics3"], expected)


def test_field_reads_the_text_alone(tmp_path, prepared):
    assert not prepared(*write(tmp_path, FORMS["txt"]), field="txt").has_images


def test_images_are_upright_and_in_rgb():
    upright, tags = noise(5, 3), Image.Exif()
    tags[0x0112] = 6
    assert np.array_equal(decode(encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=tags)), upright)
    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 9, 8, 7])
    cases = [
        (encoded(palette), (9, 8, 7)),
        (encoded(palette, "GIF", transparency=1), (255, 255, 255)),
        (encoded(Image.new("RGBA", (2, 2), (0, 255, 0, 51))), (204, 255, 204)),
        (encoded(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("I;16", (2, 2), 100 * 257)), (100, 100, 100)),
        (encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
        (encoded(Image.new("L", (2, 2), 77), "BMP"), (77, 77, 77)),
        (encoded(Image.new("1", (2, 2), 1), "TIFF"), (255, 255, 255)),
    ]
    assert [decode(content).getpixel((1, 1)) for content, _ in cases] == [colour for _, colour in cases]


@pytest.mark.parametrize(("family", "cap", "most"), [("idefics3", (3 * TILE) ** 2, 4 * 10), ("qwen2_5_vl", 400, 6)])
def test_thin_images_keep_to_the_cap(tmp_path, prepared, family, cap, most):
    sizes = [(1, 3000), (3000, 1), (2, 150), (900, 9), (1, 7)]
    members = {
        f"{at}.{kind}": data
        for at, size in enumerate(sizes)
        for kind, data in (("png", encoded(noise(*size))), ("txt", b"a"))
    }
    found = separated(everything(prepared(*write(tmp_path, {"a.tar": tar(members)}), family=family, cap=cap)))
    assert len(found) == len(sizes)
    for _, _, (picture,) in found:
        shape = picture.inputs()["pixel_values"].shape
        assert picture.tokens == (4 * shape[1] if family == "idefics3" else shape[0] // 4) <= most


def bomb():
    content = png(0)
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def with_bad_images(folder, bad, good=12):
    names = [*bad, *(f"{at}.png" for at in range(good))]
    write(
        folder, {f"{at}.png": png(at) for at in range(good)} | {name: it for name, it in bad.items() if it is not None}
    )
    return write(folder, {"a.jsonl": jsonl({"image": name, "text": f"<{name}>"} for name in names)})


BAD = {
    "bomb.png": bomb(),
    "cut.jpg": encoded(noise(64, 64), "JPEG")[:-300],
    "page.jpg": b"<html>404</html>",
    "empty.png": b"",
    "missing.png": None,
}


def test_a_few_bad_images_are_counted_and_skipped(tmp_path, prepared):
    corpus = prepared(*with_bad_images(tmp_path, BAD))
    assert corpus.skipped_images == 5
    assert len(pixels_in(everything(corpus))) == 12
    assert any("skipped: 5" in note and "80,000,000 pixels" in note for note in corpus.stream(128, 0).notes)


def test_too_many_bad_images_stop_the_work(tmp_path, prepared):
    (source,) = with_bad_images(tmp_path, BAD | {"x" * 300: None})
    with pytest.raises(UserError, match=r"6 of 18 images .* 33% .*bomb.png .*a.jsonl, line 1.*cut.jpg"):
        prepared(source, most_bad=0.33)
    assert prepared(source, most_bad=0.34).skipped_images == 6


def test_a_wrong_folder_is_noticed_early(tmp_path, prepared):
    records = ({"image": f"{at}.png", "text": "a"} for at in range(3000))
    with pytest.raises(UserError, match=r"1,000 of 1,000 images .*no such file"):
        prepared(*write(tmp_path, {"a.jsonl": jsonl(records)}))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": "https://example.invalid/a.png", "text": "a"}, "never fetched"),
        (
            {"messages": turns([{"type": "image_url", "image_url": {"url": "http://a.invalid/b"}}], "a")},
            "never fetched",
        ),
        ({"images": ["0.png"] * 3, "messages": turns("<image><image>", "a")}, "3 images and 2 <image> markers"),
        ({"images": ["0.png"], "messages": turns([IMAGE, IMAGE], "a")}, "places for 2 .* it has 1"),
        ({"messages": turns([IMAGE], "a")}, "places for 1 .* it has 0"),
        ({"images": ["0.png"], "messages": turns("a", [IMAGE])}, "a response has an image"),
        ({"image": "0.png", "messages": turns("a", "b")[1:]}, "no user's message"),
        ({"image": 7, "text": "a"}, "expected a path"),
        ({"image": "A" * 5000, "text": "a"}, "is not a path"),
        ({"image": "0.png", "input_ids": [5, 6]}, "cannot go with an image"),
    ],
)
def test_bad_records_are_named(tmp_path, prepared, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2.*{message}"):
        prepared(write(tmp_path, {"a.jsonl": jsonl([{"text": "a"}, record]), "0.png": png(0)})[0])


def test_an_unsorted_tar_is_refused(tmp_path, prepared):
    members = {"0.txt": b"a", "1.txt": b"b", "0.png": png(0), "1.png": png(1)}
    with pytest.raises(UserError, match=r"a.tar/0: .* not neighbours"):
        prepared(*write(tmp_path, {"a.tar": tar(members)}))


@every_family
def test_truncation_never_splits_an_image(tmp_path, models, prepared, family):
    messages = turns([IMAGE], "a", [text("b"), IMAGE], "c")
    records = [{"messages": messages, "images": ["0.png", "1.png"]}, {"text": "word " * 20}]
    source = write(tmp_path, {"a.jsonl": jsonl(records), "0.png": png(0), "1.png": png(1)})[0]
    corpus, words = prepared(source, family=family, cap=(2 * TILE) ** 2), tiny_vision.tokenizer(family)
    options = {"size": {"longest_edge": 2 * TILE}} if family == "idefics3" else {}
    whole = stock_inputs(models[family], messages, [drawing(0)[0], drawing(1)[0]], **options)["input_ids"][0].tolist()
    start = whole.index(words.encode("b")[0], whole.index(words.eos_token_id)) + 1
    stop = whole.index(words.eos_token_id, start)
    for seq_len in range(start - 2, stop + 2):
        rows = an_epoch(corpus, seq_len)
        ((ids, _, pictures),) = separated(rows[rows.image_mask.any(1)])
        assert ids == whole[: start if start <= seq_len < stop else seq_len]
        assert len(pictures) == 1 + (seq_len >= stop)
        assert corpus.stream(seq_len, 0).tokens_per_epoch == rows.lengths.sum()


@every_family
def test_an_image_token_in_text_is_text(tmp_path, prepared, family):
    token = {"idefics3": "<image>", "qwen2_5_vl": "<|image_pad|>"}[family]
    records = [
        {"messages": turns([text(f"1{token}"), IMAGE, text(token)], f"2{token}"), "image": "0.png"},
        {"messages": turns(f"<image>3{token}<image>", "4"), "image": "1.png"},
        {"messages": turns(f"5{token}", "6")},
    ]
    source = write(tmp_path, {"a.jsonl": jsonl(records), "0.png": png(0), "1.png": png(1)})[0]
    corpus, words = prepared(source, family=family), tiny_vision.tokenizer(family)
    rows = everything(corpus)
    assert torch.equal(rows.image_mask, rows.input_ids == words.convert_tokens_to_ids(token))
    assert sorted(len(pictures) for _, _, pictures in separated(rows)) == [0, 1, 1]
    spelt = words.decode(rows.input_ids[~rows.image_mask])
    assert all(f"{number}{token}" in spelt for number in "1235")
    assert any("is read as text" in note for note in corpus.stream(128, 0).notes)


def test_no_image_is_both_trained_on_and_held_out(tmp_path, prepared):
    write(tmp_path, {f"{copy}{at}.png": png(at) for at in range(60) for copy in "ab"})
    first = [{"image": f"{copy}{at}.png", "text": f"{copy}{at}"} for copy in "ab" for at in range(60)]
    second = [{"images": [f"a{at}.png", f"b{(at + 1) % 60}.png"], "text": "pair"} for at in range(60)]
    alone, pairs = write(tmp_path, {"1.jsonl": jsonl(first), "2.jsonl": jsonl(second)})
    corpus = prepared(alone)
    held_out, training = pixels_in(corpus.held_out(128, 10**6)), pixels_in(an_epoch(corpus))
    assert len(held_out) == 2 * len(set(held_out)) == 120 - len(training) > 0
    assert not set(held_out) & set(training)
    corpus = prepared(alone, pairs, run="both", weights=[1, 1])
    held_out, training = pixels_in(corpus.held_out(128, 10**6)), pixels_in(corpus.stream(128, 0).read(range(300)))
    assert len(set(held_out)) + len(set(training)) == len(set(held_out + training)) == 60


def test_batches_keep_their_pictures(tmp_path, prepared):
    source = tiny_vision.conversations(tmp_path, 20)
    stream = prepared(source, family="qwen2_5_vl").stream(96, 0)
    rows, order = stream.read(range(30)), [29, 3, 17, 3]
    again = Corpus(tmp_path / "run").stream(96, 0).read(order)
    rejoined = Batch.joined([rows[row : row + 1] for row in order])
    for same in rows[torch.tensor(order)], rejoined, replace(rejoined, labels=rejoined.input_ids), rejoined.decoded():
        assert torch.equal(same.image_mask, again.image_mask)
        assert pixels_in(same) == pixels_in(again) != []
    plain = Batch(rows.input_ids, rows.position_ids, rows.loss_mask, rows.labels, rows.lengths)
    assert plain.pictures == ((),) * 30
    assert Batch.joined([plain, rows]).image_mask.sum(1).tolist() == [0] * 30 + rows.image_mask.sum(1).tolist()
    decoded = again.decoded()
    (tmp_path / "run/packed-0/images.bytes").unlink()
    assert len(pixels_in(decoded)) == sum(map(len, again.pictures))


def test_a_packed_folder_stands_alone_and_suits_one_processor(tmp_path, models, prepared):
    source, words = tiny_vision.conversations(tmp_path / "raw", 12), tiny_vision.tokenizer("idefics3")
    imaging = Imaging.of(models["idefics3"], None, 0)
    raw = inspect([str(source)], words, imaging=imaging)
    assert "images 10, image tokens 40" in raw
    assert "<image>×4" in raw
    assert "images 10" in inspect([str(source)], None)
    for workers in 1, 3:
        pack([str(source)], words, tmp_path / f"by-{workers}", imaging=imaging, workers=workers)
    assert len({path.read_bytes() for path in tmp_path.glob("by-*/dsprune-index.json")}) == 1
    expected = pixels_in(everything(prepared(source, run="direct")))
    (tmp_path / "raw").rename(tmp_path / "gone")
    packed = (tmp_path / "by-1").rename(tmp_path / "packed")
    assert pixels_in(everything(prepared(packed))) == expected
    assert "<image>×4" in inspect([str(packed)], None)
    with pytest.raises(UserError, match=r"packed was made with another cap .* is 1024, and this run's is 4096"):
        prepared(packed, cap=4096)
    with pytest.raises(UserError, match="another image processor: its kind"):
        prepared(packed, family="qwen2_5_vl", words=words)
    imaging.settings["processor"]["image_mean"] = [0, 0, 0]
    with pytest.raises(UserError, match="another image processor: its image_mean"):
        inspect([str(packed)], words, imaging=imaging)
    with pytest.raises(UserError, match="packed holds images, and the model takes none"):
        prepare([str(packed)], words, tmp_path / "text", field=None, tokens=1)


def test_images_in_place_are_checked(tmp_path, prepared, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_COPIED_BYTES", 0)
    monkeypatch.chdir(tmp_path)
    write(tmp_path, FORMS["llava"])
    corpus = prepared("d/a.jsonl")
    monkeypatch.chdir("/")
    assert (tmp_path / "run/packed-0/images.bytes").stat().st_size == 0
    assert "images that were not copied, and must stay where they are: 4" in corpus.stream(128, 0).notes
    assert len(set(pixels_in(everything(corpus)))) == 4
    (tmp_path / "d/i/2.png").write_bytes(png(2)[::-1])
    with pytest.raises(UserError, match=r"2.png has changed"):
        everything(corpus).decoded()
    (tmp_path / "d/i").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"0.png: no such file"):
        prepared(str(tmp_path / "d/a.jsonl"), begun=True)


def test_a_text_model_refuses_images(tmp_path):
    assert Imaging.of(tiny.save(tiny.model(), tmp_path / "model"), None, 0.01) is None
    with pytest.raises(UserError, match=r"a.jsonl, line 1: this has an image, and .* takes none"):
        prepare(write(tmp_path, FORMS["llava"])[:1], CHAT, tmp_path / "run", field=None, tokens=1)


def test_smolvlm2_is_seen_as_smolvlm_is(tmp_path, models):
    config = json.loads((models["idefics3"] / "config.json").read_text()) | {"model_type": "smolvlm"}
    processor = tiny_vision.PROCESSORS["idefics3"] | {"image_processor_type": "SmolVLMImageProcessor"}
    write(tmp_path, {"config.json": dumped(config)})
    with pytest.raises(UserError, match=r"has no preprocessor_config.json"):
        Imaging.of(tmp_path, None, 0)
    write(tmp_path, {"processor_config.json": dumped({"image_processor": processor | {"video_sampling": {"fps": 1}}})})
    assert Imaging.of(tmp_path, 4096, 0).settings == Imaging.of(models["idefics3"], 4096, 0).settings


@pytest.mark.parametrize("only_lists", [False, True])
def test_smolvlms_template_serves_text_and_own_writing(tmp_path, prepared, only_lists):
    words = tiny_vision.tokenizer("idefics3")
    if only_lists:  # as the first release had it: a string is silently left out
        words.chat_template = words.chat_template.replace("m.content is string", "false")
    source = write(tmp_path, {"a.jsonl": jsonl({"messages": turns(question, "Yes")} for question in "ab")})
    (ids, labels, _), _ = separated(everything(prepared(*source, words=words)))
    assert words.decode(ids) == "<|im_start|>User: a<end_of_utterance>\nAssistant: Yes<end_of_utterance>\n"
    assert words.decode(labels[labels >= 0]) == " Yes<end_of_utterance>"
    script = Script(Encoder(words), 200)
    row = Dialogue(script, words.encode(f"{script.space}a"), Random(0))
    for token in words.encode("<end_of_utterance> Yes<end_of_utterance> b"):
        while row.scripted:
            row.add(0)
        row.add(token)
    assert row.ids == ids + words.encode("User: b")
    assert words.decode(np.array(row.ids)[row.scored]) == " Yes<end_of_utterance>"


def test_an_image_in_every_conversation_leaves_nothing_to_train_on(tmp_path, prepared):
    write(tmp_path, {f"{at}.png": png(at) for at in range(20)})
    one, pairs = ([{"images": ["0.png", f"{at * step}.png"], "text": f"{at}"} for at in range(20)] for step in (0, 1))
    with pytest.raises(UserError, match="about one image stay together"):
        prepared(*write(tmp_path, {"a.jsonl": jsonl(one)}))
    with pytest.raises(UserError, match="shares an image with a held-out one"):
        prepared(*write(tmp_path, {"a.jsonl": jsonl(pairs)})).stream(128, 0)


def test_a_damaged_list_of_images_is_named(tmp_path, prepared):
    corpus = prepared(write(tmp_path, FORMS["llava"])[0])
    shard = tmp_path / "run/packed-0/train-chat-00000.tar"
    shard.write_bytes(shard.read_bytes().replace(b'"grid":[2,2]', b'"grid":[2,3]'))
    with pytest.raises(UserError, match=r"train-chat-00000.tar or its index is damaged"):
        an_epoch(corpus)
