import re

import pytest
from transformers import Qwen2Config

import dsprune
from dsprune import recipe
from dsprune.arguments import FLAGS
from dsprune.cli import main
from dsprune.config import parse_settings, schema
from dsprune.layout import Placement
from dsprune.models.architecture import Architecture
from dsprune.parallel.hardware import Machine
from tests import launch, tiny
from tools import settings_page

# The language model of Qwen2.5-VL-3B.
PUBLISHED = Qwen2Config(
    hidden_size=2048, intermediate_size=11008, num_hidden_layers=36, num_attention_heads=16, num_key_value_heads=2
)


def resolved(tokens, other_teacher=False, **given):
    model = Architecture(PUBLISHED)
    settings = parse_settings({"model": "m", "out": "o", "sparsity": 0.33, "tokens": tokens, "method": "digs"} | given)
    settings = recipe.with_sizes(settings, model, room=2**34)
    settings = settings.with_defaults({"seq_len": recipe.seq_len_choices(settings, model, [], 2**20)[0]})
    settings = recipe.with_batch(settings)
    return recipe.with_schedule(settings, model, settings.batch_tokens, other_teacher)


def test_the_rules_meet_the_published_recipe_at_its_scale():
    settings = resolved("134B", other_teacher=True, **{"digs.c_g": 1e-4})
    assert (settings.train.lr, settings.digs.gate_lr, settings.train.dense_steps) == (1e-4, 1e-2, 1000)
    assert (settings.digs.initial_logit, settings.digs.noise, settings.train.freeze_embeddings) == (5, 1, False)
    assert settings.digs.prune_share == pytest.approx(114 / 134, abs=0.005)


@pytest.mark.parametrize("tokens", ["6k", "250k", "30M", "1T"])
@pytest.mark.parametrize("other_teacher", [False, True])
def test_every_budget_gets_a_usable_schedule(tokens, other_teacher):
    settings = resolved(tokens, other_teacher=other_teacher)
    assert settings.tokens // settings.batch_tokens >= recipe.MIN_STEPS
    assert bool(settings.train.dense_steps) == other_teacher


def test_what_the_user_sets_is_kept():
    settings = resolved("1.5M", **{"train.lr": "3e-5", "digs.prune_share": 0.9, "batch_tokens": "4096"})
    assert (settings.tokens, settings.train.lr, settings.digs.prune_share) == (1_500_000, 3e-5, 0.9)
    assert settings.batch_tokens == 4096


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"tokens": "250k"}, "cocurve"),
        ({"tokens": "250k", "batch_tokens": 128}, "cocurve+digs"),
        ({"tokens": "100B"}, "cocurve+digs"),
        ({"tokens": "250k", "digs.gate_lr": 0.1}, "cocurve+digs"),
    ],
)
def test_auto_always_starts_with_cocurve(given, method):
    assert resolved(method="auto", **given).method == method


@pytest.mark.parametrize("tokens", ["250k", "100B"])
def test_own_text_is_bounded_and_not_repeated_much(tokens):
    settings = resolved(tokens, data="text.jsonl")
    assert settings.train.own_text_tokens <= 20_000_000
    assert 0 < settings.own_text * settings.tokens <= 4 * settings.train.own_text_tokens


def test_the_settings_page_is_current():
    assert (launch.ROOT / "docs/settings.md").read_text() == settings_page.page()


def test_links_in_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in launch.ROOT / "README.md", *launch.ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


@pytest.mark.parametrize(
    ("lengths", "given", "gibibytes", "expected"),
    [
        ([100] * 50, {}, 64, 512),
        ([100] * 50 + [1500], {}, 64, 2048),
        ([700] * 500 + [30_000], {}, 64, 2048),  # one outlier does not slow every step
        ([30_000] * 50, {}, 640, 16384),  # the model's context
        ([30_000] * 50, {}, 8, 4096),
        ([30_000] * 50, {"tokens": 30_000}, 64, 1024),
        ([3000] * 50, {"tokens": 10**6, "batch_tokens": 3072}, 64, 1024),
        ([3000] * 50, {"seq_len": 128}, 64, 128),
    ],
)
def test_the_default_length_follows_the_conversations(lengths, given, gibibytes, expected):
    model = Architecture(tiny.model(max_position_embeddings=16384).config)
    placement = Placement(model, model, Machine("cpu", 1, gibibytes * 2**30, "float32"), None)
    settings = parse_settings({"model": "-", "out": "-", "sparsity": 0.3, "data": "-"} | given)
    assert placement.with_layout(placement.with_sizes(settings), lengths).seq_len == expected


def test_every_plain_setting_has_a_flag_and_the_help_has_no_private_words(capsys):
    assert set(FLAGS) == {key for key in schema() if "." not in key} - {"model", "align"}
    for words in ["--version"], ["prune", "--help"]:
        with pytest.raises(SystemExit, match="0"):
            main(words)
    said = capsys.readouterr().out
    assert said.startswith(f"dsprune {dsprune.__version__}\n")
    assert "how small (give one):" in said
    assert not re.search(r"\b(rows?|ranks?|gates?|stream|ZeRO|FFN|stock)\b", said)
