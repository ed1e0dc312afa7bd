"""Make a small data set for a SmolVLM model: crops of photographs, signs and pages, with the model's own answers.

    python tools/draw_images.py MODEL --photos FOLDER --text TEXT.jsonl --fonts FOLDER --count 500 --out train

A sixth of the photographs and of the words are used only with `--part test`, and the rest only without it.
"""

import argparse
import json
import re
import textwrap
import zlib
from pathlib import Path
from random import Random

from ask import Asker
from PIL import Image, ImageDraw, ImageFont

from dsprune.data.decoding import decode
from dsprune.data.formats import is_image

SIDE, NEW_TOKENS, ROUNDS = 512, 48, 3
ABOUT_PHOTOS = [
    *("Describe this image.", "Describe this image briefly.", "What is in this picture?", "Write a short caption."),
    *("What is the main subject of this image?", "What colours do you see?", "What is in the background?"),
]
ABOUT_TEXT = [
    *("What does the text say?", "What does the text say?", "Read the text in this image.", "What is written here?"),
    *("Transcribe the text.", "Describe this image."),
]


def cropped(path: Path, rng: Random) -> Image.Image:
    photo = decode(path.read_bytes())
    width, height = (round(size * rng.uniform(0.65, 1)) for size in photo.size)
    left, top = rng.randint(0, photo.width - width), rng.randint(0, photo.height - height)
    photo = photo.crop((left, top, left + width, top + height))
    photo.thumbnail((SIDE, SIDE))
    return photo


def lettered(words: list[str], fonts: list[Path], rng: Random) -> tuple[Image.Image, str]:
    """A sign of a few words or a page of more, and what it says."""
    is_sign = rng.random() < 0.7
    count = rng.randint(1, 3) if is_sign else rng.randint(6, 14)
    first = rng.randrange(len(words) - count)
    text = rng.choice([str.upper, str.title, str] if is_sign else [str])(" ".join(words[first : first + count]))
    lines = textwrap.fill(text, 14 if is_sign else 28, break_long_words=False)
    light, dark = (tuple(rng.randint(low, low + 85) for _ in range(3)) for low in (170, 0))
    ground, ink = (dark, light) if is_sign and rng.random() < 0.5 else (light, dark)
    image = Image.new("RGB", (SIDE, rng.randint(SIDE // 2, SIDE)), ground)
    draw, face = ImageDraw.Draw(image), rng.choice(fonts)
    _, _, width, height = draw.textbbox((0, 0), lines, ImageFont.truetype(face, 100))
    size = rng.uniform(60, 88) * min(image.width / width, image.height / height)
    middle = image.width / 2, image.height / 2
    draw.text(middle, lines, ink, ImageFont.truetype(face, size), "mm", align="center" if is_sign else "left")
    if is_sign and rng.random() < 0.5:
        draw.rectangle((6, 6, image.width - 7, image.height - 7), outline=ink, width=5)
    return image.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor=ground), text


def whole(answer: str, stopped: bool) -> str:
    """One that does not stop is cut to its whole sentences, and may be empty."""
    sentences = re.match(r".*\D[.!?]\"?(?=\s|$)", answer, re.DOTALL)
    return answer if stopped else sentences[0] if sentences else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name in "photos", "text", "fonts", "out":
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--part", choices=["train", "test"], default="train")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    def belongs(name: str) -> bool:
        return (zlib.crc32(name.lower().encode()) % 6 == 0) == (options.part == "test")

    photos = [path for path in sorted(options.photos.rglob("*")) if is_image(path.name) and belongs(path.name)]
    fonts = sorted(options.fonts.rglob("*.[ot]tf"))
    with options.text.open(encoding="utf-8") as lines:
        text = " ".join(json.loads(line)["text"] for line in lines if line.strip())
    words = list(filter(belongs, re.findall(r"\b[A-Za-z]{3,12}\b", text)))
    if not (photos and fonts and len(words) > 100):
        parser.error(f"too little to draw from: {len(photos)} photographs, {len(fonts)} fonts, {len(words)} words")
    ask = Asker(options.model, sees=True)
    Random(options.seed).shuffle(photos)
    (options.out / "images").mkdir(parents=True, exist_ok=True)

    def drawn(number: int) -> tuple[dict[str, str], str]:
        rng, record = Random(f"{options.seed} {options.part} {number}"), {"image": f"images/{number:06}.jpg"}
        if number % 2:
            image, record["words"] = lettered(words, fonts, rng)
        else:
            photo = photos[number // 2 % len(photos)]
            image, record["photo"] = cropped(photo, rng), photo.name
        image.save(options.out / record["image"], quality=92)
        return record, rng.choice(ABOUT_TEXT if number % 2 else ABOUT_PHOTOS)

    done = tried = 0
    with (options.out / "conversations.jsonl").open("w", encoding="utf-8") as out:
        while done < options.count and tried < ROUNDS * options.count:
            numbers = range(tried, tried + min(options.batch, options.count - done))
            records, questions = zip(*map(drawn, numbers), strict=True)
            images = [decode((options.out / record["image"]).read_bytes()) for record in records]
            written = [whole(*each) for each in ask(list(questions), images, NEW_TOKENS)]
            for record, question, answer in zip(records, questions, written, strict=True):
                if not answer:
                    (options.out / record["image"]).unlink()
                    continue
                turns = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": answer}]
                print(json.dumps(record | {"messages": turns}), file=out, flush=True)
                done += 1
            tried = numbers.stop
            print(f"{done} of {options.count} written, {tried - done} dropped", flush=True)


if __name__ == "__main__":
    main()
