"""Small tokenizers, models and texts, made on the spot."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_GEMMA = {"attention_bias": True, "head_dim": 10, "sliding_window": 6, "query_pre_attn_scalar": 7}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 7, "head_dim": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"attention_bias": True, "head_dim": 10},
    "gemma": {"attention_bias": True, "head_dim": 10},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "phi3": {"sliding_window": 9, "pad_token_id": 1, "partial_rotary_factor": 0.5},
    "gpt2": {"n_inner": 88, "n_positions": 256},
}


def tokenizer(chat_template=None, adds_bos=False):
    """One token a byte."""
    symbols = ["<s>", "</s>", "<|turn|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.add_special_tokens(symbols[:4])
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def model(family="llama", seed=0, **changes):
    """Random weights of awkward sizes, with biases and norms that are not at their neutral values."""
    sizes = {"vocab_size": 263, "hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    fields = sizes | heads | {"initializer_range": 0.1} | FAMILIES.get(family, FAMILIES["gemma3_text"]) | changes
    if family == "gpt2":
        del fields["num_key_value_heads"], fields["intermediate_size"]
    if family == "gemma3":  # with a tower, which is only carried along
        tower = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
        tower |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
        fields = {"text_config": fields, "vision_config": tower, "mm_tokens_per_image": 4, "image_token_index": 262}
    torch.manual_seed(seed)
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields), dtype=torch.float32)
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return made.eval()


def sentences(count, seed=0):
    """Text with enough structure for a small model to learn."""
    rng = random.Random(seed)
    people, acts = ["Ada", "Bo", "Cy", "Dee", "Émile"], ["sees", "paints", "counts", "sells"]
    things = ["apples", "boats", "clouds", "drums", "eels", "ferns"]

    def sentence():
        a, b = rng.randrange(50), rng.randrange(50)
        return f"{rng.choice(people)} {rng.choice(acts)} {a} and {b} {rng.choice(things)}, {a + b} in all."

    return [" ".join(sentence() for _ in range(rng.randint(1, 4))) for _ in range(count)]


def save(made, folder, its_tokenizer=None):
    made.save_pretrained(folder)
    (its_tokenizer or tokenizer()).save_pretrained(folder)
    return folder
