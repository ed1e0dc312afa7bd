"""Make conversations about articles, with a model's own answers. Those that it does not end are left out.

python tools/write_chats.py MODEL articles.jsonl --questions 800 > chats.jsonl
"""

import argparse
import json
import re
from pathlib import Path
from random import Random

from ask import Asker

NEW_TOKENS, BATCH = 112, 96
QUESTIONS = [
    *("What is {name}? Answer briefly.", "Tell me about {name} in two sentences.", "Why is {name} known?"),
    *("Write one sentence with the word '{word}'.", "What does '{word}' mean?", "Give three words like '{word}'."),
    *("Rewrite this more simply: {sentence}", "What is this about? {sentence}", "Ask a question about: {sentence}"),
    *("What is {a} + {b}?", "Write a one-line Python function that adds {a} to a number."),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("articles", type=Path)
    parser.add_argument("--questions", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    text = " ".join(json.loads(line)["text"] for line in options.articles.read_text(encoding="utf-8").splitlines())
    patterns = {
        "name": r"(?<=[a-z] )[A-Z][a-z]+(?: [A-Z][a-z]+)+",
        "word": r"\b[a-z]{6,12}\b",
        "sentence": r"(?<=\. )[A-Z][^.\n]{60,160}\.",
    }
    pools = {key: re.findall(pattern, text) for key, pattern in patterns.items()} | dict.fromkeys("ab", range(100))
    rng, ask = Random(options.seed), Asker(options.model, sees=False)
    drawn = (
        rng.choice(QUESTIONS).format(**{key: rng.choice(pool) for key, pool in pools.items()})
        for _ in range(options.questions)
    )
    questions = sorted(dict.fromkeys(drawn), key=len)
    for batch in (questions[first : first + BATCH] for first in range(0, len(questions), BATCH)):
        for question, (answer, stopped) in zip(batch, ask(batch, [], NEW_TOKENS), strict=True):
            if stopped:
                turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                print(json.dumps({"messages": turns}), flush=True)


if __name__ == "__main__":
    main()
