"""Small vision-language models and conversations with images, made on the spot and without dsprune."""

import json
import random

import torch
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests import tiny

FAMILIES = ("idefics3", "qwen2_5_vl")
_LIKE = {"smolvlm": "idefics3"}
TILE = 32  # pixels along a tile of the idefics3 model, which makes 4 tokens. Qwen makes one of 8 × 8 pixels
QWEN_MAX_PIXELS = 12 * 8 * 8
CONTENT = (
    "{% if m.content is string %}TEXT{{ m.content }}{% else %}START{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
)
# These write what the real models' templates do, less Qwen's default system message.
TEMPLATES = {
    "idefics3": "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    + CONTENT.replace("TEXT", "{{ ' ' }}")
    .replace("START", "{{ '' if m.content[0].type == 'image' else ' ' }}")
    .replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
    "qwen2_5_vl": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    + CONTENT.replace("TEXT", "").replace("START", "").replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
}
SPECIAL = {
    "idefics3": [
        *("<end_of_utterance>", "<fake_token_around_image>", "<image>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
    ],
    "qwen2_5_vl": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
}
PROCESSORS = {
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "do_image_splitting": True,
        "max_image_size": {"longest_edge": TILE},
        "size": {"longest_edge": 4 * TILE},
        "resample": 1,
    },
    "qwen2_5_vl": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor",
        "min_pixels": 4 * 8 * 8,
        "max_pixels": QWEN_MAX_PIXELS,
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
    },
}
COLOURS = ("red", "green", "blue", "yellow", "white", "black")


def tokenizer(family):
    """One token a byte."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *SPECIAL[family]]
    symbols = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.add_special_tokens(special)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    ends = "<end_of_utterance>" if family == "idefics3" else "<|im_end|>"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=ends, pad_token="<|endoftext|>", chat_template=TEMPLATES[family]
    )


def model(family, seed=0, **changes):
    """Random weights of awkward sizes, with biases and norms that are not at their neutral values."""
    words = tokenizer(_LIKE.get(family, family))
    ids = words.get_vocab()
    text = {"vocab_size": len(ids) + 4, "hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.1}
    text |= {"bos_token_id": 1, "eos_token_id": words.eos_token_id, "pad_token_id": 0}
    tower = {"hidden_size": 32, "intermediate_size": 52, "initializer_range": 0.1}
    if family != "qwen2_5_vl":
        text |= {"model_type": "llama"} | changes
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 4, "image_size": TILE, "patch_size": 8}
        whole = {"image_token_id": ids["<image>"], "scale_factor": 2, "pad_token_id": 0}
    else:
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}} | changes
        tower |= {"depth": 2, "num_heads": 4, "patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
        tower |= {"out_hidden_size": text["hidden_size"]}
        whole = {f"{name}_token_id": ids[f"<|{name}_pad|>"] for name in ("image", "video")}
        whole |= {f"vision_{name}_token_id": ids[f"<|vision_{name}|>"] for name in ("start", "end")}
    tied = changes.get("tie_word_embeddings", False)
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, tie_word_embeddings=tied, **whole)
    torch.manual_seed(seed)
    made = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return made.eval()


def save(family, folder, **changes):
    """A folder laid out as the real repositories are. `changes` go to the text model's config."""
    made, family = model(family, **changes), _LIKE.get(family, family)
    tiny.save(made, folder, tokenizer(family))
    (folder / "chat_template.jinja").unlink()
    words = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "tokenizer_config": words | {"chat_template": TEMPLATES[family]},
        "chat_template": {"chat_template": TEMPLATES[family]},
        "preprocessor_config": PROCESSORS[family],
    }
    if family == "idefics3":
        files["processor_config"] = {"image_seq_len": 4, "processor_class": "Idefics3Processor"}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def stock_inputs(folder, messages, images, *, prompt=False, **options):
    """Arguments of the stock model, for messages with a {"type": "image"} part for each PIL image.

    `options` go to the image processor. Without them, images get the tokens that dsprune gives them by default.
    """
    words = AutoTokenizer.from_pretrained(folder)
    words.chat_template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    text = words.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    if not images:
        return dict(words(text, return_tensors="pt"))
    if (folder / "processor_config.json").exists():
        pixels = Idefics3ImageProcessorPil.from_pretrained(folder, **options or {"do_image_splitting": False})
        length = json.loads((folder / "processor_config.json").read_text())["image_seq_len"]
        return dict(Idefics3Processor(pixels, words, image_seq_len=length)([images], [text], return_tensors="pt"))
    # Qwen's own processor cannot be built without torchvision.
    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt", **options)
    first, *rest = text.split("<|image_pad|>")
    counts = (pixels["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
    inputs = {**words(text, return_tensors="pt"), **pixels}
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == words.convert_tokens_to_ids("<|image_pad|>")).int()}


def drawing(seed, size=None):
    """A box on a plain ground, and the colours of both."""
    rng = random.Random(seed)
    width, height = size or (rng.randint(16, 70), rng.randint(16, 70))
    box, ground = rng.sample(COLOURS, 2)
    image = Image.new("RGB", (width, height), ground)
    left, top = rng.randint(0, width // 2), rng.randint(0, height // 2)
    ImageDraw.Draw(image).rectangle((left, top, left + width // 3, top + height // 3), box)
    return image, box, ground


def conversations(folder, count, seed=0):
    """A JSONL file in LLaVA's style. Every fourth conversation has no image, and every tenth has two."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for number, sentence in enumerate(tiny.sentences(count, seed)):
        names, question, answer = [], f"Go on, {number}.", sentence[:30]
        if number % 4 != 3:
            names = [f"images/{seed}-{number}-{place}.png" for place in range(2 if number % 10 == 4 else 1)]
            for name in names:
                image, box, ground = drawing(name)
                image.save(folder / name)
            question, answer = "<image>" * len(names) + "What is it?", f"A {box} box on {ground}."
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps({"messages": turns} | ({"images": names} if names else {})) + "\n")
    path = folder / f"conversations-{seed}.jsonl"
    path.write_text("".join(lines))
    return path
