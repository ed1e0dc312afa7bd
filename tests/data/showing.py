"""What becomes of records, as text with the scored tokens in ⟦ ⟧, and small templates that behave like real ones."""

from functools import cache
from itertools import groupby

from dsprune.data.encoding import Encoder
from dsprune.data.readers import read
from tests import tiny
from tests.data.helpers import jsonl

S, U, A, T = (f"<|turn|>{role}\n" for role in ("system", "user", "assistant", "tool"))
E = "<|end|>"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
DEFINITIONS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"


def template(content="{{ m.content }}", before="", opening=""):
    each = "{% for m in messages %}<|turn|>{{ m.role + '\n' }}" + content + "<|end|>{% endfor %}"
    return before + each + "{% if add_generation_prompt %}{{ '<|turn|>assistant\n" + opening + "' }}{% endif %}"


PLAIN = template()
WITH_TOOLS = template("{{ m.content }}" + CALLS, DEFINITIONS)


@cache
def tokenizer(source):
    return tiny.tokenizer(source)


def marked(tokens, words):
    ids = tokens.ids.tolist()
    if tokens.mask is None:
        return words.decode(ids)
    stretches = groupby(zip(ids, tokens.mask.tolist(), strict=True), lambda pair: pair[1])
    texts = ((scored, words.decode([token for token, _ in pairs])) for scored, pairs in stretches)
    return "".join(f"⟦{text}⟧" if scored else text for scored, text in texts)


def encoded(content, source=PLAIN, name="a.jsonl", field=None):
    """The sequences and the notes for a file's bytes, or for a list of records."""
    notes = []
    documents = read(content if isinstance(content, bytes) else jsonl(content), name, field)
    return list(Encoder(tokenizer(source)).encode_all(documents, notes, 1)), notes


def shown(content, source=PLAIN, **options):
    sequences, notes = encoded(content, source, **options)
    return [marked(tokens, tokenizer(source)) for tokens in sequences], notes


def call(arguments, name="find", content=None, **more):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": content, "tool_calls": [{"type": "function", "function": function, **more}]}
