"""The forms in which people hold questions, answers and tool calls."""

import csv
import io
import json

import pyarrow as pa
import pytest

from dsprune.data import parquet as arrow
from dsprune.data.cache import Cache
from dsprune.data.documents import Text
from dsprune.data.layouts import Parquet
from dsprune.data.storage import existing
from dsprune.errors import UserError
from tests.data.helpers import parquet, turns
from tests.data.showing import WITH_TOOLS, A, E, S, T, U, call, shown, tokenizer

QUESTION, ANSWER = turns("Why?", "So.")
EXCHANGE = f"{U}Why?{E}{A}⟦So.{E}⟧"
BAD = turns("Why?", "No.")
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"properties": {"a": {"type": "integer"}}}}}

PAIRS = {
    "alpaca": {"instruction": "Why?", "input": "", "output": "So."},
    "alpaca, asked in its input": {"instruction": "", "input": "Why?", "output": "So."},
    "response": {"prompt": "Why?", "response": "So."},
    "capitals": {"Question": "Why?", "answer": "So.", "tokens": 3},
    "squad": {"question": "Why?", "answers": {"text": ["So.", "So"], "answer_start": [0, 0]}},
    "preference": {"prompt": "Why?", "chosen": "So.", "rejected": "No, that is not so at all."},
    "preference in messages": {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": BAD[1:]},
    "ultrafeedback": {"prompt": "Why?", "chosen": [QUESTION, ANSWER], "rejected": BAD},
    "implicit prompt": {"chosen": [QUESTION, ANSWER], "rejected": BAD},
    "openai preference": {"input": {"messages": [QUESTION]}, "preferred_output": [ANSWER], "non_preferred_output": BAD},
    "kto": {"prompt": "Why?", "completion": "So.", "label": True},
}
DIALOGUES = {
    "hh-rlhf": {"chosen": "\n\nHuman: Why?\n\nAssistant: So.", "rejected": "\n\nHuman: Why?\n\nAssistant: No."},
    "hh-rlhf in two": {"prompt": "\n\nHuman: Why?\n\nAssistant:", "chosen": " So.", "rejected": " No."},
    "sharegpt preference": {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": BAD[1]},
    "glaive": {"chat": "USER: Why?\n\n\nASSISTANT: So. <|endoftext|>\n\n\n"},
    "json text": {"messages": json.dumps([QUESTION, ANSWER])},
    "python text": {"conversations": repr(SHAREGPT)},
    "a list a key": {"conversations": {"from": ["human", "gpt"], "value": ["Why?", "So."]}},
    "bare": [QUESTION, ANSWER],
}


@pytest.mark.parametrize("form", PAIRS | DIALOGUES)
def test_every_form_gives_the_question_and_its_answer(form):
    assert shown([(PAIRS | DIALOGUES)[form]]) == ([EXCHANGE], [])


@pytest.mark.parametrize("form", [form for form in PAIRS if form != "openai preference"])
def test_every_form_reads_the_same_from_parquet(form):
    content = parquet(**{name: [value] for name, value in PAIRS[form].items()})
    assert shown(content, name="a.parquet") == ([EXCHANGE], [])


@pytest.mark.parametrize("form", PAIRS)
def test_a_model_with_no_template_reads_the_question_and_its_answer_as_text(form):
    assert shown([PAIRS[form]], None) == (["Why?\n\nSo.</s>"], [])


def test_a_completion_that_brings_its_own_space_continues_the_prompt():
    assert shown([{"prompt": "The sky is", "completion": " blue."}], None)[0] == ["The sky is blue.</s>"]


def test_a_prompt_that_only_begins_like_a_transcript_keeps_its_answer():
    assert shown([{"prompt": "Human: a?", "chosen": "b"}])[0] == [f"{U}Human: a?{E}{A}⟦b{E}⟧"]


def test_system_prompts_histories_and_contexts():
    records = [
        {"system": "Be kind.", "history": [["Hi", "Hello"]], "instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Who?", "context": "Ada won.", "response": "Ada", "category": "closed_qa"},
        {"id": "t0.1", "system_prompt": "Be kind.", "question": "1+2?", "response": 3},
    ]
    expected = [
        f"{S}Be kind.{E}{U}Hi{E}{A}⟦Hello{E}⟧{U}Add.\n\n1 2{E}{A}⟦3{E}⟧",
        f"{U}Who?\n\nAda won.{E}{A}⟦Ada{E}⟧",
        f"{S}Be kind.{E}{U}1+2?{E}{A}⟦3{E}⟧",
    ]
    assert shown(records) == (expected, [])


def test_a_text_field_keeps_its_meaning_and_what_it_lacks_is_named():
    assert shown([PAIRS["alpaca"] | {"text": "Q: Why? A: So."}]) == (["Q: Why? A: So.</s>"], [])
    noted = ["the field 'instruction' holds text that is not used, as in a.jsonl, line 1"]
    assert shown([PAIRS["alpaca"]], field="output") == (["So.</s>"], noted)
    content = parquet(text=["a"], url=["http://a.invalid/b"], summary=["It is a tale of one letter."])
    assert shown(content, name="a.parquet")[1] == [
        "the field 'summary' holds text that is not used, as in a.parquet, row 1"
    ]


def test_the_advice_for_unknown_fields_keeps_the_questions():
    with pytest.raises(UserError, match=r"'q', 'a'\. Name a question and its answer with --field QUESTION,ANSWER"):
        shown([{"q": "Why?", "a": "So."}])
    assert shown([{"q": "Why?", "a": "So."}], field="q,a") == ([EXCHANGE], [])
    assert shown(parquet(a=["So."], q=["Why?"]), name="a.parquet", field="q,a") == ([EXCHANGE], [])
    assert shown([PAIRS["preference in messages"]], field="chosen") == ([EXCHANGE], [])


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}])
def test_a_turn_of_no_weight_is_not_scored(mark):
    messages = [QUESTION, BAD[1] | mark, QUESTION, ANSWER | {"weight": 1}]
    assert shown([{"messages": messages}]) == ([f"{U}Why?{E}{A}No.{E}{EXCHANGE}"], [])


def test_records_with_nothing_to_learn_are_counted():
    records = [PAIRS["kto"], PAIRS["kto"] | {"label": False}, PAIRS["alpaca"] | {"output": " "}]
    assert shown(records) == (
        [EXCHANGE],
        [
            "conversations with no response were left out: 1, such as a.jsonl, line 3",
            "conversations whose responses are all marked as not for training were left out: 1, "
            "such as a.jsonl, line 2",
        ],
    )


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"input": [3, 1]}, "[3, 1]"),
        ({"input": 0}, "0"),
        ({"context": ["One.", "Two."]}, "One.\n\nTwo."),
        ({"context": {"é": 1}}, '{"é": 1}'),
        ({"context": "Ada won.", "question": "Why?", "input": []}, "Ada won."),
        ({"options": ["So.", "No."]}, "So.\nNo."),
    ],
)
@pytest.mark.parametrize("pair", [{"instruction": "Why?", "output": "So."}, {"prompt": "Why?", "completion": "So."}])
def test_all_of_a_question_is_written(pair, more, expected):
    content = parquet(**{name: [value] for name, value in (pair | more).items()})
    whole = [f"{U}Why?\n\n{expected}{E}{A}⟦So.{E}⟧"]
    assert shown([pair | more]) == shown(content, name="a.parquet") == (whole, [])


@pytest.mark.parametrize(("name", "value"), [("input", 5), ("choices", ["Al", "Ed"])])
def test_what_cannot_be_written_into_messages_is_named(name, value):
    note = f"the field {name!r} holds text that is not used, as in a.jsonl, line 1"
    assert shown([{"prompt": [QUESTION], "chosen": [ANSWER], name: value}]) == ([EXCHANGE], [note])


def test_answers_that_are_letters_or_lists_of_numbers():
    records = [{"question": "Who?", "choices": ["Al", "Ed"], "answer": "B"}, {"prompt": "Count.", "output": [1, 2]}]
    assert shown(records)[0] == [f"{U}Who?\n\nA. Al\nB. Ed{E}{A}⟦B{E}⟧", f"{U}Count.{E}{A}⟦[1, 2]{E}⟧"]


def test_a_table_may_mix_text_with_questions(tmp_path):
    content = parquet(text=["a", None, ""], question=[None, "Why?", "Why?"], answer=[None, "So.", "So."])
    assert shown(content, name="a.parquet") == (["a</s>", EXCHANGE, EXCHANGE], [])
    (tmp_path / "a.parquet").write_bytes(content)
    indexed = Parquet(existing(str(tmp_path / "a.parquet")), None)  # an index by 0.1.0 has no tokens for the questions
    assert list(indexed.fetch(0, 3, Cache(2**20))) == [Text("a"), Text(""), Text("")]


@pytest.mark.parametrize("tools", ["none", ["search"], "[{", 3])
def test_tools_that_are_not_definitions_are_counted(tools):
    note = "conversations lost tools that are not definitions in valid JSON: 2, such as a.jsonl, line 1"
    assert shown([{"messages": [QUESTION, ANSWER], "tools": tools}] * 2, WITH_TOOLS) == ([EXCHANGE] * 2, [note])


@pytest.mark.parametrize("calls", [[], [{"id": "1"}]])
def test_a_response_with_no_usable_call_is_counted(calls):
    messages = [QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, QUESTION, ANSWER]
    sequences, (note,) = shown([{"messages": messages}, {"messages": messages[:2]}])
    assert sequences == [f"{U}Why?{E}{A}{E}{EXCHANGE}"]
    assert note.endswith("no call, are not scored: 2, such as a.jsonl, line 1")


def test_fields_beside_a_document_do_not_stop_it():
    quiz = {"question": "Who?", "choices": ["Al", "Ed"], "answer": 1}
    records = [
        quiz | {"text": "a"},
        quiz | {"text": None},
        quiz | {"messages": [QUESTION, ANSWER | {"thinking": True}]},
        {"messages": [QUESTION, ANSWER, QUESTION], "answer": ["So.", "So"]},
    ]
    sequences, notes = shown(records)
    assert sequences[:3] == ["a</s>", "</s>", EXCHANGE]
    assert sequences[3].startswith(EXCHANGE)
    assert "messages lost reasoning that is not text: 1, such as a.jsonl, line 3" in notes


FUNCTION = {"name": "find", "arguments": {"a": 1}}
CALLERS = {
    "object": {"messages": [QUESTION, call({"a": 1})], "tools": [TOOL]},
    "arguments as text": {"messages": [QUESTION, call('{"a":1}')], "tools": [TOOL]},
    "tools as text": {"messages": [QUESTION, call({"a": 1})], "tools": json.dumps([TOOL])},
    "each tool as text": {"messages": [QUESTION, call({"a": 1})], "tools": [json.dumps(TOOL)]},
    "calls as text": {
        "messages": [QUESTION, {"role": "assistant", "tool_calls": json.dumps([FUNCTION])}],
        "tools": TOOL,
    },
    "old openai": {"messages": [QUESTION, {"role": "assistant", "function_call": FUNCTION}], "functions": [TOOL]},
    "sharegpt": {
        "conversations": [QUESTION, {"from": "function_call", "value": json.dumps(FUNCTION)}],
        "tools": [TOOL],
    },
    "xlam": {"query": "Why?", "answers": json.dumps([FUNCTION]), "tools": json.dumps([TOOL])},
}


@pytest.mark.parametrize("form", CALLERS)
def test_every_form_of_tool_call_is_written_as_stock_transformers_writes_it(form):
    stock = tokenizer(WITH_TOOLS).apply_chat_template([QUESTION, call({"a": 1}, content="")], [TOOL], tokenize=False)
    assert shown([CALLERS[form]], WITH_TOOLS) == ([stock.replace(f'find({{"a": 1}}){E}', f'⟦find({{"a": 1}}){E}⟧')], [])


def test_sharegpt_calls_and_observations():
    asked = {"from": "function_call", "value": json.dumps(FUNCTION)}
    entries = [SHAREGPT[0], asked, asked, {"from": "observation", "value": {"b": 2}}, SHAREGPT[1]]
    expected = f'{U}Why?{E}{A}⟦find({{"a": 1}})find({{"a": 1}}){E}⟧{T}{{"b": 2}}{E}{A}⟦So.{E}⟧'
    assert shown([{"conversations": entries}], WITH_TOOLS) == ([expected], [])


def test_tools_that_the_system_prompt_defines_are_not_written_twice():
    system = {"role": "system", "content": f"<tools>{json.dumps([TOOL])}</tools>"}
    (text,), _ = shown([{"messages": [system, QUESTION, ANSWER], "tools": json.dumps([TOOL])}], WITH_TOOLS)
    assert text == f"{S}{system['content']}{E}{EXCHANGE}"


def test_parquet_adds_no_nulls_and_a_null_in_json_stays():
    other = {
        "type": "function",
        "function": {"name": "see", "parameters": {"properties": {"city": {"type": "string"}}}},
    }
    messages, tools = [[QUESTION, call({"a": 1})], [QUESTION, call({"city": "Oslo"}, "see")]], [[TOOL], [other]]
    expected = [
        f'{json.dumps(TOOL)}{U}Why?{E}{A}⟦find({{"a": 1}}){E}⟧',
        f'{json.dumps(other)}{U}Why?{E}{A}⟦see({{"city": "Oslo"}}){E}⟧',
    ]
    assert shown(parquet(messages=messages, tools=tools), WITH_TOOLS, name="a.parquet") == (expected, [])
    assert '⟦find({"a": null})' in shown([{"messages": [QUESTION, call({"a": None})]}], WITH_TOOLS)[0][0]


@pytest.mark.parametrize(
    ("kind", "stored", "expected"),
    [
        (pa.map_(pa.string(), pa.int8()), [("a", 1)], {"a": 1}),
        (pa.json_(), '{"a": null}', {"a": None}),
        (pa.struct({"day": pa.timestamp("s")}), {"day": 86_400}, {"day": "1970-01-02"}),
    ],
)
def test_arrows_own_types_become_json_again(kind, stored, expected):
    calls = pa.StructArray.from_arrays([pa.array(["find"]), pa.array([stored], kind)], ["name", "arguments"])
    message = pa.StructArray.from_arrays([pa.array(["assistant"]), calls], ["role", "function_call"])
    batch = pa.record_batch({"messages": pa.ListArray.from_arrays([0, 1], message)})
    (document,) = arrow.documents_in(batch, None, "a", 0)
    assert document.messages[0]["tool_calls"][0]["function"]["arguments"] == expected


ROWS = [["instruction", "input", "output"], ["Add; then, say.", "", 'It is "3".\nVoilà.'], ["Indent.", "x", "    x"]]


def saved(rows=ROWS, encoding="utf-8", before="", **options):
    content = io.StringIO(newline="")
    csv.writer(content, **options).writerows(rows)
    return (before + content.getvalue()).encode(encoding)


SHEETS = {
    "excel.csv": saved(encoding="utf-8-sig"),
    "unicode.tsv": saved(encoding="utf-16", delimiter="\t"),
    "europe.csv": saved(delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.csv": saved(delimiter="\t", lineterminator="\r"),
    "hint.csv": saved(before="sep=|\r\n", delimiter="|"),
    "pandas.csv": saved([["", *ROWS[0]], ["0", *ROWS[1]], ["1", *ROWS[2]]], lineterminator="\n"),
    "ragged.csv": saved([[], ["Instruction ", "INPUT", "Output", ""], ROWS[1], [" "], [*ROWS[2], "", ""]]),
    "spaced.csv": saved(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
}


@pytest.mark.parametrize("name", SHEETS)
def test_a_table_reads_the_same_however_it_was_saved(name):
    expected = [f'{U}Add; then, say.{E}{A}⟦It is "3".\nVoilà.{E}⟧', f"{U}Indent.\n\nx{E}{A}⟦    x{E}⟧"]
    assert shown(SHEETS[name], name=name) == (expected, [])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_table_keeps_its_spaces_and_may_count_tokens(quoting):
    pair = saved([["prompt", "completion"], ["It is", " Paris "]], quoting=quoting)
    assert shown(pair, None, name="a.csv")[0] == ["It is Paris </s>"]
    counted = saved([["instruction", "output", "tokens"], ["Why?", "So.", 12]], quoting=quoting)
    assert shown(counted, name="a.csv") == ([EXCHANGE], [])


def test_cells_may_hold_messages_unquoted_quotes_and_long_text():
    for field in (None, "messages"):
        assert shown(saved([["messages"], [json.dumps(SHAREGPT)]]), name="a.csv", field=field)[0] == [EXCHANGE]
    assert shown(b'id\ttext\n1\tSay "no"\n2\tb\n', name="a.tsv")[0] == ['Say "no"</s>', "b</s>"]
    limit = csv.field_size_limit()
    assert shown(saved([["text"], ["a" * (limit + 1)]]), name="a.csv")[0] == ["a" * (limit + 1) + "</s>"]
    assert csv.field_size_limit() == limit
