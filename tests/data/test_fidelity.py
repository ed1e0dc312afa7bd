"""What a record says reaches the model as at inference, under templates of every habit, or is counted."""

import json
import re

import pytest
from tokenizers import normalizers, pre_tokenizers, processors

from dsprune.data import responses
from dsprune.data.documents import Text
from dsprune.data.encoding import Encoder
from dsprune.data.tokenizer_check import check_tokens
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import turns
from tests.data.showing import CALLS, PLAIN, WITH_TOOLS, A, E, S, T, U, call, encoded, shown, template, tokenizer

SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "rain"}
QUESTION, ANSWER = turns("Why?", "So.")
TOOLS = [{"name": "find", "description": "Finds it."}]
STRIPPED = "{{ m.content.split('</think>')[-1] }}"
LAST_QUESTION = (
    "{% set rest = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in rest %}{% if m.role == 'user' %}"
    "[Q]{{ messages[0].content + '|' if loop.last and rest != messages }}{{ m.content }}[A]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
ALTERNATING = template(
    "{{ raise_exception('Take turns') if m.role != loop.cycle('user', 'assistant') }}{{ m.content }}"
)


@pytest.mark.parametrize(
    ("opening", "response", "expected"),
    [
        ("", {"content": "<think>why</think>4"}, f"⟦<think>why</think>4{E}⟧"),
        ("<think>\n", {"content": "<think>\nwhy</think>4"}, f"<think>\n⟦why</think>4{E}⟧"),
        ("<think>\n", {"content": "why</think>4"}, f"<think>\n⟦why</think>4{E}⟧"),
        ("<think>\n", {"content": "4", "reasoning_content": "why"}, f"<think>\n⟦why\n</think>\n\n4{E}⟧"),
        ("<think>\n", {"content": "4"}, f"⟦4{E}⟧"),
        ("", call({"a": 1}, content="<think>why</think>"), f'⟦<think>why</think>find({{"a": 1}}){E}⟧'),
    ],
)
def test_reasoning_that_a_template_strips_follows_the_generation_prompt(opening, response, expected):
    record = {"messages": [QUESTION, {"role": "assistant"} | response]}
    assert shown([record], template(STRIPPED + CALLS, opening=opening)) == ([f"{U}Why?{E}{A}{expected}"], [])


def test_reasoning_goes_in_the_key_that_the_template_reads():
    record = {"messages": [QUESTION, ANSWER | {"reasoning": "Hm."}]}
    assert shown([record], template("{{ m.thinking }}{{ m.content }}")) == ([f"{U}Why?{E}{A}⟦Hm.So.{E}⟧"], [])


def test_a_system_prompt_that_moves_to_the_last_question_is_in_every_prompt():
    record = {"messages": [SYSTEM, *turns("a", "b", "c", "d")]}
    expected = ["[Q]Be brief.|a[A]⟦ b</s>⟧", "[Q]a[A] b</s>[Q]Be brief.|c[A]⟦ d</s>⟧"]
    assert shown([record], LAST_QUESTION) == (expected, [])
    stock = tokenizer(LAST_QUESTION).apply_chat_template(record["messages"][:-1], tokenize=False)
    assert expected[1].startswith(f"{stock}⟦")


def test_tools_that_move_to_the_last_question_are_in_every_prompt():
    source = template("{{ tools | tojson if tools and m.role == 'user' and loop.revindex < 3 }}{{ m.content }}")
    listed = json.dumps(TOOLS)
    expected = [f"{U}{listed}a{E}{A}⟦b{E}⟧", f"{U}a{E}{A}b{E}{U}{listed}c{E}{A}⟦d{E}⟧"]
    assert shown([{"messages": turns("a", "b", "c", "d"), "tools": TOOLS}], source) == (expected, [])


def test_the_sequences_of_one_conversation_are_one_family():
    records = [{"messages": [SYSTEM, *turns(first, "b", "c", "d")]} for first in "xy"] + [{"messages": turns("a", "b")}]
    one, same, other, its_same, alone = (tokens.family for tokens in encoded(records, LAST_QUESTION)[0])
    assert one == same != other == its_same
    assert alone is None


def test_roles_that_a_template_lacks_are_said_by_the_user():
    record = {"messages": [SYSTEM | {"role": "developer"}, QUESTION, ANSWER, RESULT, ANSWER]}
    assert shown([record], ALTERNATING) == ([f"{U}Be brief.\n\nWhy?{E}{A}⟦So.{E}⟧{U}rain{E}{A}⟦So.{E}⟧"], [])


@pytest.mark.parametrize(
    "each_call",
    [
        "{{ c.function.name + c.function.arguments }}",
        "{{ c.function.name }}{{ c.function.arguments }}",
        "{{ c.name }}{{ c.arguments | tojson }}",
        "{{ c.function.name + c.function.arguments | tojson if not m.content is string }}",
    ],
)
def test_calls_are_given_in_the_form_that_the_template_takes(each_call):
    source = template("{{ m.content or '' }}{% for c in m.tool_calls or [] %}" + each_call + "{% endfor %}")
    expected = f'{U}Why?{E}{A}⟦find{{"a": "é"}}{E}⟧'
    assert shown([{"messages": [QUESTION, call({"a": "é"})]}], source) == ([expected], [])


def test_ids_are_shortened_for_a_template_that_insists():
    source = template(
        "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}"
        "{{ raise_exception('Nine') if id | length != 9 }}#{{ id }}{% endfor %}{{ m.content }}" + CALLS
    )
    named = [call({}, id="call_1"), RESULT | {"tool_call_id": "call_1"}]
    (text,), notes = shown([{"messages": [QUESTION, *named, call({}), RESULT, ANSWER]}], source)
    first, its_result, second, the_other = re.findall(r"#(\w{9})", text)
    assert first == its_result != second == the_other
    assert not notes


def test_a_call_that_the_template_cannot_write_is_counted_and_left_out():
    record = {"messages": [QUESTION, call({"a": 1}), RESULT, ANSWER], "tools": TOOLS}
    sequences, notes = shown([record, record])
    assert sequences == [f"{U}Why?{E}{T}rain{E}{A}⟦So.{E}⟧"] * 2
    assert notes == [
        "tool calls that the model's chat template cannot write were left out: 2, such as a.jsonl, line 1",
        "conversations lost their tool definitions, which the model's chat template does not write: 2, "
        "such as a.jsonl, line 1",
    ]
    with pytest.raises(UserError, match=r"most of the data would be lost, 1 of 1 responses: tool calls .* line 1"):
        shown([{"messages": [QUESTION, call({"a": 1})]}])


LOSSES = {
    "no place": (PLAIN, [QUESTION, ANSWER | {"reasoning_content": "Hm."}], "lost their reasoning", 1),
    "beside": (
        template("{{ m.content if not m.tool_calls }}" + CALLS),
        [QUESTION, call({}, content="Hm.")],
        "beside",
        1,
    ),
    "malformed": (WITH_TOOLS, [QUESTION, call('{"a": ')], "not valid JSON", 0),
    "refused": (ALTERNATING, [QUESTION, QUESTION, ANSWER], r"refuses.*\(Take turns\)", 0),
    "no arguments": (
        template("{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}"),
        [QUESTION, call({"city": ["Oslo"]})],
        "does not write whole",
        0,
    ),
    "a cut question": (
        template("{{ m.content[:50] if m.role == 'user' else m.content }}"),
        turns("word " * 10 + "last", "So."),
        "follow a message",
        1,
    ),
    "a late system prompt": (
        template("{{ m.content if loop.first or m.role != 'system' }}"),
        [QUESTION, SYSTEM, ANSWER],
        "lost a system prompt",
        1,
    ),
}


@pytest.mark.parametrize("case", LOSSES)
def test_what_is_lost_is_counted_with_its_place(case):
    source, messages, expected, kept = LOSSES[case]
    sequences, (note,) = shown([{"messages": [QUESTION, ANSWER]}, {"messages": messages}], source)
    assert re.search(expected, note)
    assert ": 1, such as a.jsonl, line 2" in note
    assert len(sequences) == 1 + kept


def test_a_template_may_respace_and_escape_with_no_note():
    source = template("{{ m.content | tojson if m.role == 'tool' else m.content.replace('\\n\\n', '\\n') }}")
    record = {"messages": [SYSTEM, *turns("a\n\nb", "c\n\nd"), RESULT | {"content": '"é"\n'}, ANSWER]}
    expected = f'{S}Be brief.{E}{U}a\nb{E}{A}⟦c\nd{E}⟧{T}"\\"é\\"\\n"{E}{A}⟦So.{E}⟧'
    assert shown([record], source) == ([expected], [])


def test_words_that_the_tokenizer_loses_are_counted_and_most_of_them_refused():
    words, notes = tiny.tokenizer(), []
    words.backend_tokenizer.normalizer = normalizers.Replace("é", "")
    list(Encoder(words).encode_all([Text("a b"), Text("a café", where="here")], notes, 1))
    assert [note.partition("cannot spell")[2] for note in notes] == [": 1, such as here ('café')"]
    core = words.backend_tokenizer
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), core.pre_tokenizer])
    with pytest.raises(UserError, match="cannot spell 3 of 3 words, such as in here"):
        list(Encoder(words).encode_all([Text("spaces are lost", where="here")], [], 1))


def characters_rendered(monkeypatch, source, calls):
    words, sizes = tokenizer(source), []
    stock = type(words).apply_chat_template

    def counting(*arguments, **options):
        sizes.append(len(text := stock(words, *arguments, **options)))
        return text

    monkeypatch.setattr(words, "apply_chat_template", counting)
    steps = [message for at in range(calls) for message in (call({"a": at}), RESULT)]
    (text,), _ = shown([{"messages": [QUESTION, *steps], "tools": TOOLS}], source)
    assert text.count("⟦") == calls
    return sum(sizes)


@pytest.mark.parametrize("source", [WITH_TOOLS, WITH_TOOLS.replace(E, ";")])
def test_work_is_linear_in_the_number_of_calls(monkeypatch, source):
    assert characters_rendered(monkeypatch, source, 300) < 11 * characters_rendered(monkeypatch, source, 30)


def test_responses_that_each_need_a_sequence_are_limited(monkeypatch):
    monkeypatch.setattr(responses, "MAX_PROMPTS", 2)
    sequences, (note,) = shown([{"messages": [SYSTEM, *turns(*"abcdef")]}], LAST_QUESTION)
    assert len(sequences) == 2
    assert "left out: 1, such as a.jsonl, line 1 (at most 2 responses" in note


@pytest.mark.parametrize("source", [None, PLAIN, "{{ bos_token }}" + PLAIN, "{{ raise_exception('No') }}"])
@pytest.mark.parametrize("added", ["$A", "<s> $A", "<s> $A </s>", "<|turn|> $A"])
def test_text_begins_as_stock_transformers_begins_it(source, added):
    words = tiny.tokenizer(source)
    special = [("<s>", 0), ("</s>", 1), ("<|turn|>", 2)]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(single=added, special_tokens=special)
    check_tokens(words)
    stock = words("Some text")["input_ids"]
    assert Encoder(words).plain(Text("Some text")).ids.tolist() == stock + [1] * (stock[-1] != 1)


def test_a_disagreement_with_stock_transformers_is_refused():
    words = tiny.tokenizer(PLAIN)
    words.split_special_tokens = True
    with pytest.raises(UserError, match=r"From token 0 of a conversation, transformers gives .* and dsprune \[2, "):
        check_tokens(words)
    words = tiny.tokenizer()
    words.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 0)])
    with pytest.raises(UserError, match=r"From token 1 of a text, transformers gives \[0, "):
        check_tokens(words)
