"""Ask a model the first question of each conversation, with stock transformers, and count how it answers.

    python tools/ask.py MODEL conversations.jsonl [--trust-remote-code]

A record may have an `image`, and the `words` that are written in it.
"""

import argparse
import json
import re
from pathlib import Path

import torch
import transformers
from PIL import Image


class Asker:
    def __init__(self, name: str, sees: bool, trust_remote_code: bool = False) -> None:
        model_class = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        self.model = model_class.from_pretrained(name, dtype=torch.bfloat16, trust_remote_code=trust_remote_code)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        if sees:
            self.processor = transformers.AutoProcessor.from_pretrained(name, backend="pil", trust_remote_code=False)
            self.processor.image_processor.do_image_splitting = False
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def __call__(self, questions: list[str], images: list[Image.Image], new_tokens: int) -> list[tuple[str, bool]]:
        """Greedy answers, each with whether the model ended it."""
        contents = [[{"type": "image"}, {"type": "text", "text": each}] if images else each for each in questions]
        turns = [[{"role": "user", "content": content}] for content in contents]
        prompts = self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        pictures = {"images": [[image] for image in images]} if images else {}
        inputs = self.processor(text=prompts, **pictures, padding=True, padding_side="left", return_tensors="pt")
        written = self.model.generate(**inputs.to(self.model.device), max_new_tokens=new_tokens, do_sample=False)
        written, ends = written[:, inputs["input_ids"].shape[1] :].cpu(), self.model.generation_config.eos_token_id
        texts = self.processor.batch_decode(written, skip_special_tokens=True)
        return list(zip(map(str.strip, texts), torch.isin(written, torch.tensor(ends)).any(1).tolist(), strict=True))


def words_of(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("conversations", type=Path)
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--batch", type=int, default=48)
    options = parser.parse_args()
    records = list(map(json.loads, options.conversations.read_text(encoding="utf-8").splitlines()))
    ask, answers = Asker(options.model, "image" in records[0], options.trust_remote_code), []
    for first in range(0, len(records), options.batch):
        batch = records[first : first + options.batch]
        images = [Image.open(options.conversations.parent / each["image"]) for each in batch if "image" in each]
        questions = [each["messages"][0]["content"].removeprefix("<image>") for each in batch]
        answers += ask(questions, images, options.new_tokens)
    written = read = 0
    for record, (answer, _) in zip(records, answers, strict=True):
        print(json.dumps({"question": record["messages"][0]["content"], "answer": answer}))
        words = words_of(record.get("words", ""))
        written, read = written + len(words), read + len(words & words_of(answer))
    print(f"{sum(stopped for _, stopped in answers)} of {len(answers)} answers end by themselves")
    if written:
        print(f"{read} of the {written} words in the images are in the answers")


if __name__ == "__main__":
    main()
