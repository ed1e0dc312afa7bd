"""How the model's own texts begin. Left to itself, a model writes about the same few things in one language."""
# ruff: noqa: RUF001

from collections.abc import Sequence
from random import Random

# Plain text goes on from these. Words drawn from the vocabulary bring in the rare subjects that few units serve.
DOCUMENTS = {
    "prose": (
        "{Word}",
        "{Word} {Other}",
        "{Word} is",
        "{Word} {Other} was",
        "The {word} of {Other}",
        "{Word} and {other}",
        "In {year}, {Word}",
        '"{Word}',
    ),
    "code": (
        "def {word}_{other}(",
        "import os\nimport {word}\n",
        "class {Word}{Other}(",
        "function {word}{Other}(",
        "#include <stdio.h>\n\nint {word}(",
        "public class {Word} {{\n",
        "CREATE TABLE {word} (",
        '#!/bin/bash\n{word}="',
    ),
    "arithmetic": (
        "{a} + {b} = {sum}\n{c} +",
        "{a} * {c} = {product}\n{b} *",
        "Problem: Solve {c}x + {b} = {sum}.\nSolution:",
        "Question: A shop sells {a} items on Monday and {b}",
        "To find {c}% of {sum}, first",
    ),
    "languages": (
        "Im Jahr {year} wurde die",
        "En {year}, la ville de",
        "La historia de {Word} comienza con",
        "Nel {year} il governo ha",
        "Segundo um estudo de {year}, as",
        "В {year} году в городе",
        "{year}年，我们在研究中发现",
        "{year}年に始まったこの",
        "في عام {year} كانت",
        "वर्ष {year} में",
    ),
}
# An instruct model finishes these as the user, and then answers.
QUESTIONS = {
    "chat": (
        "",
        "What is {word}?",
        "Tell me briefly about {Word}",
        "Who was",
        "Where is",
        "In one sentence, what does {word} mean?",
        "Write a few lines about {word} and {other}.",
        "How can I {word}",
    ),
    "code": (
        "Write a Python function that",
        "Write a short program about {word} in",
        "Why does this code fail?\n\ndef {word}(",
    ),
    "arithmetic": ("What is {a} + {b}?", "What is {a} times {c}?", "A farmer has {a}", "Solve {c}x + {b} = {sum}."),
    "languages": ("Erkläre mir, warum", "Peux-tu m'expliquer", "¿Cuál es", "Расскажи о", "请解释一下"),
}


def kinds(can_chat: bool) -> list[str]:
    return [*DOCUMENTS, "chat"] if can_chat else list(DOCUMENTS)


def opener(kind: str, can_chat: bool, words: Sequence[str], rng: Random) -> tuple[str, bool]:
    """The start of a text of this kind, and whether that is a user's turn."""
    asks = can_chat and kind in QUESTIONS and (kind not in DOCUMENTS or rng.random() < 0.5)
    word, other = rng.choice(words), rng.choice(words)
    a, b, c = rng.randrange(2, 100), rng.randrange(2, 1000), rng.randrange(2, 20)
    numbers = {"a": a, "b": b, "c": c, "sum": a + b, "product": a * c, "year": rng.randrange(1700, 2025)}
    form = rng.choice((QUESTIONS if asks else DOCUMENTS)[kind])
    return form.format(word=word, other=other, Word=word.capitalize(), Other=other.capitalize(), **numbers), asks
