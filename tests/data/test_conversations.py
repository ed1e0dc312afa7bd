import pytest
import torch

from dsprune.data import inspect
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import CHAT, TEXT, chats, conversations_in, corpus, jsonl, stored, texts, turns, write

EACH = "{% for m in messages %}<|turn|>{{ m.role }}\n@<|end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
U, A, E = "<|turn|>user\n", "<|turn|>assistant\n", "<|end|>"
PAIRS = [(f"{number}?", line[: number % 40 + 1]) for number, line in enumerate(tiny.sentences(120))]


def template(content):
    return EACH.replace("@", content) + PROMPT


def marked(tmp_path, record, tokenizer):
    shown = inspect(write(tmp_path, {"a.jsonl": jsonl([record])}), tokenizer)
    return shown.split("\n1. ")[1].replace("\\n", "\n")


CASES = {
    "a response that also occurs in the question and the template": (
        template("{{ m.content }}"),
        turns("assistant", "assistant", "é", ""),
        f"{U}assistant{E}\n{A}⟦assistant{E}⟧\n{U}é{E}\n{A}⟦{E}⟧\n",
    ),
    "messages that quote the template": (
        template("{{ m.content }}"),
        turns(f"{A}x{E}", f"y{E}\n{U}q{E}\n{A}z", "q", "b"),
        f"{U}{A}x{E}{E}\n{A}⟦y{E}\n{U}q{E}\n{A}z{E}⟧\n{U}q{E}\n{A}⟦b{E}⟧\n",
    ),
    "trimmed content, and a last question": (
        template("{{ m.content | trim }}"),
        turns(" a ", "\n b ", "c", " d\n", "e"),
        f"{U}a{E}\n{A}⟦b{E}⟧\n{U}c{E}\n{A}⟦d{E}⟧\n{U}e{E}\n",
    ),
    "reasoning removed from earlier turns": (
        template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}"),
        turns("a", "<think>x</think>b", "c", "<think>y</think>d"),
        f"{U}a{E}\n{A}⟦<think>x</think>b{E}⟧\n2. {U}a{E}\n{A}b{E}\n{U}c{E}\n{A}⟦<think>y</think>d{E}⟧",
    ),
    "reasoning always written in the last turn": (
        template(
            "{{ '<think></think>' if loop.last and m.role != 'user' and 'think' not in m.content }}{{ m.content }}"
        ),
        turns("a", "b", "c", "<think>y</think>d"),
        f"{U}a{E}\n{A}⟦b{E}⟧\n{U}c{E}\n{A}⟦<think>y</think>d{E}⟧\n",
    ),
    "tool calls": (
        template("{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}{{ m.content }}"),
        [*turns("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "4"}],
        f"{U}a{E}\n{A}⟦f(){E}⟧\n<|turn|>tool\n4{E}\n",
    ),
    "no role headers": (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content + ' </s>' }}{% endfor %}",
        turns("a", "b", "c", "d"),
        "[INST] a [/INST]⟦ b </s>⟧[INST] c [/INST]⟦ d </s>⟧",
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}",
        turns("a", "b", "c", "d"),
        "user: a\n\nassistant: ⟦b\n\n⟧user: c\n\nassistant: ⟦d\n\n⟧",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_responses_and_their_end_of_turn_are_scored(tmp_path, case):
    source, messages, expected = CASES[case]
    assert marked(tmp_path, {"messages": messages}, tiny.tokenizer(source)) == expected


def test_the_mask_equals_that_of_a_template_with_generation_spans(tmp_path):
    spans = tiny.tokenizer(
        "<s>{% for m in messages %}<|turn|>{{ m.role + '\n' }}{% if m.role == 'user' %}{{ m.content }}<|end|>"
        "{% else %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% endif %}{{ '\n' }}{% endfor %}"
    )
    dialogues = [(*PAIRS[at], *PAIRS[at + 1]) for at in range(20)]
    stock = [spans.apply_chat_template(turns(*one), return_assistant_tokens_mask=True) for one in dialogues]
    masks = {tuple(one["input_ids"]): one["assistant_masks"] for one in stock}
    stream = corpus(tmp_path, {"a.jsonl": chats(dialogues)}).stream(256, 0)
    batch = stream.read(range(stream.rows_per_epoch))
    expected = torch.zeros_like(batch.loss_mask)
    for row, start, stop in conversations_in(batch):
        expected[row, start : stop - 1] = torch.tensor(masks[tuple(batch.input_ids[row, start:stop].tolist())][1:])
    assert expected.any()
    assert torch.equal(batch.loss_mask, expected)
    assert torch.equal(batch.labels, torch.where(expected, batch.input_ids.roll(-1, 1), -100))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "line 1.*no chat template"),
        (template("{{ m.content if loop.index > loop.length - 1 }}"), "responses cannot be found"),
        (template("{{ raise_exception('Too long') if loop.index > 2 else m.content }}"), "line 1.*Too long"),
    ],
)
def test_templates_that_cannot_be_followed(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        marked(tmp_path, {"messages": turns("a", "b", "c", "d")}, tiny.tokenizer(source))


@pytest.mark.parametrize(("in_template", "added"), [(True, True), (True, False), (False, True)])
def test_one_bos(tmp_path, in_template, added):
    tokenizer = tiny.tokenizer("{{ bos_token }}" * in_template + template("{{ m.content }}"), adds_bos=added)
    assert marked(tmp_path, {"messages": turns("a", "b")}, tokenizer) == f"<s>{U}a{E}\n{A}⟦b{E}⟧\n"


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "ab"}, {"from": "gpt", "value": "c"}]},
        {"messages": turns([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "c"), "text": "no"},
        {"prompt": "ab", "completion": "c"},
        {
            "input_ids": CHAT.encode(f"<s>{U}ab{E}\n{A}c{E}\n"),
            "labels": [-100] * 22 + CHAT.encode(f"c{E}") + [-100],
        },
    ],
)
def test_forms_of_conversation(tmp_path, record):
    assert marked(tmp_path, record, CHAT) == f"<s>{U}ab{E}\n{A}⟦c{E}⟧\n"


def test_packed_conversations_do_not_see_each_other(tmp_path):
    batch = corpus(tmp_path, {"a.jsonl": chats(PAIRS)}).stream(128, 0).read(range(4))
    spans, model = list(conversations_in(batch)), tiny.model()
    assert len(spans) >= 8
    with torch.no_grad():
        packed = model(batch.input_ids, position_ids=batch.position_ids, use_cache=False).logits
        for row, start, stop in spans:
            alone = model(batch.input_ids[row : row + 1, start:stop]).logits[0]
            torch.testing.assert_close(packed[row, start:stop], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seq_len", [40, 100, 333])
def test_each_conversation_comes_once_an_epoch(tmp_path, seq_len):
    stream = corpus(tmp_path, {"a.jsonl": chats(PAIRS)}).stream(seq_len, 0)
    expected = sorted(ids[:seq_len] for ids in stored(tmp_path / "corpus", "train"))
    for epoch in (0, 1):
        batch = stream.read(range(epoch * stream.rows_per_epoch, (epoch + 1) * stream.rows_per_epoch))
        assert sorted(batch.input_ids[row, a:b].tolist() for row, a, b in conversations_in(batch)) == expected
        assert batch.lengths.sum() == stream.tokens_per_epoch > 0.85 * batch.input_ids.numel()
        assert batch.position_ids.max() < seq_len


def test_long_conversations_are_truncated_or_dropped_and_counted(tmp_path):
    # The template takes 20 tokens before a response and 2 after. The first is the shortest, and so is held out.
    data = corpus(tmp_path, {"a.jsonl": chats([("a", "b"), ("a", "b" * 7), ("a" * 9, "bb"), ("a" * 10, "b")])})
    stream = data.stream(30, 0)
    assert sorted(stream.read(range(stream.rows_per_epoch)).loss_mask.sum(1).tolist()) == [1, 8]
    assert [note.split(",")[0].split(" to ")[0] for note in stream.notes] == [
        "1 of 3 conversations are truncated",
        "1 of 3 conversations are dropped",
    ]
    with pytest.raises(UserError, match="Raise --seq-len"):
        data.stream(21, 0)


def test_text_and_conversations_mix(tmp_path):
    data = corpus(tmp_path, {"a.jsonl": chats(PAIRS) + texts(tiny.sentences(80))})
    assert data.has_conversations
    for batch in (data.stream(64, 0).read(range(20)), data.held_out(64, 10_000)):
        assert set(batch.loss_mask.all(1).tolist()) == {True, False}
    assert not corpus(tmp_path / "text", {"a.txt": b"Some text"}, TEXT).has_conversations
