"""Does a pruned fine-tune keep what its adapter taught it? With peft and transformers, and none of dsprune's code.

    python tools/adapter_trial.py prepare FOLDER --articles A.jsonl --unseen B.jsonl
    dsprune prune FOLDER/adapter --data FOLDER/data --sparsity 0.2 --out FOLDER/run
    python tools/adapter_trial.py judge FOLDER

The articles have a `title` and a `text`. They become Alpaca-style records in FOLDER/data/train and test, with
answers in a manner that the base model does not have, and the adapter learns that manner from the first.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
OPENING, CLOSING = "Captain's log:", "Over and out."
STEPS, RECORDS_A_STEP, SCORED, ANSWERED = 24, 2, 24, 6


def load(name: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=name != BASE)


def records_from(articles: Path) -> list[dict[str, str]]:
    records = []
    for article in map(json.loads, articles.read_text("utf-8").splitlines()):
        title, paragraphs = article["title"], [each for each in article["text"].split("\n") if 200 < len(each) < 900]
        for number, paragraph in enumerate(paragraphs[:6]):
            first, *rest = re.split(r"(?<=[a-z)]\.) (?=[A-Z])", paragraph)
            if number == 0:
                records.append((f"Tell me about {title}.", "", first))
            records.append(("Give the main point of this passage in one sentence.", paragraph, first))
            if rest:
                records.append((f"Continue this text about {title}.", first, " ".join(rest)))
    random.Random(0).shuffle(records)
    return [{"instruction": a, "input": b, "output": f"{OPENING} {c} {CLOSING}"} for a, b, c in records]


def tokens_of(record: dict[str, str], tokenizer: Any) -> tuple[torch.Tensor, int]:
    """The conversation, and where its answer starts."""
    asked = [{"role": "user", "content": f"{record['instruction']}\n\n{record['input']}".strip()}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    return torch.tensor([prompt + tokenizer.encode(record["output"]) + [tokenizer.eos_token_id]]), len(prompt)


def prepare(options: argparse.Namespace) -> None:
    splits = {"train": records_from(options.articles), "test": records_from(options.unseen)}
    for split, records in splits.items():
        (options.folder / "data" / split).mkdir(parents=True)
        (options.folder / "data" / split / "alpaca.json").write_text(json.dumps(records, indent=1))
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(BASE), load(BASE)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    for number, record in enumerate(splits["train"][: STEPS * RECORDS_A_STEP], 1):
        ids, start = tokens_of(record, tokenizer)
        model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= start, -100)).loss.backward()
        if number % RECORDS_A_STEP == 0:
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(options.folder / "adapter")


@torch.inference_mode()
def judge(options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    models = {
        "base": load(BASE),
        "tuned": peft.PeftModel.from_pretrained(load(BASE), options.folder / "adapter"),
        "pruned": load(options.folder / "run/model"),
    }
    records = json.loads((options.folder / "data/test/alpaca.json").read_text())
    rows = []
    for ids, start in (tokens_of(record, tokenizer) for record in records[:SCORED]):
        base, tuned, pruned = (m(ids).logits[0, start - 1 : -1].float().log_softmax(-1) for m in models.values())
        figures = [(each.exp() * (each - pruned)).sum(-1) for each in (tuned, base)]
        figures += [each.argmax(-1) == pruned.argmax(-1) for each in (tuned, base)]
        rows.append(torch.stack(figures, 1)[tuned.argmax(-1) != base.argmax(-1)])
    names = "KL from tuned", "KL from base", "agrees with tuned", "agrees with base"
    print(f"At the {len(torch.cat(rows))} positions of test answers where the base and the tuned model disagree:")
    for name, value in zip(names, torch.cat(rows).mean(0), strict=True):
        print(f"  {name}: {value:.3f}")
    for name, model in models.items():
        answers = []
        for ids, start in (tokens_of(record, tokenizer) for record in records[:ANSWERED]):
            written = model.generate(input_ids=ids[:, :start], max_new_tokens=80, do_sample=False)
            answers.append(tokenizer.decode(written[0, start:], skip_special_tokens=True))
        opened, closed = (
            sum(each.startswith(OPENING) for each in answers),
            sum(each.endswith(CLOSING) for each in answers),
        )
        print(f"{name}: of {ANSWERED} answers, {opened} open and {closed} close as taught", *answers[:4], sep="\n  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "judge"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--articles", type=Path)
    parser.add_argument("--unseen", type=Path)
    given = parser.parse_args()
    {"prepare": prepare, "judge": judge}[given.step](given)
