"""A small model of any family, and a run that takes it through every stage."""

from tests import tiny, tiny_vision

SEEING = *tiny_vision.FAMILIES, "smolvlm"
JOB = {
    "method": "cocurve+digs",
    "sparsity": 0.7,
    "layers": 2,
    "hidden_size": 40,
    "tokens": 21 * 192,
    "own_text": 0,
    "seq_len": 96,
    "batch_tokens": 192,
    "dtype": "float32",
    "digs": {"gate_lr": 1.05},
    "cocurve": {"cut_share": 0.4, "step": 1, "curvature_tokens": 400, "refit_tokens": 1300, "batch_tokens": 96},
    "train": {"eps": 1e-6, "cross_entropy": 0.2, "freeze_embeddings": False, "validation_tokens": 192},
}


def save_any(family, folder):
    if family in SEEING:
        return tiny_vision.save(family, folder)
    return tiny.save(tiny.model(family), folder, tiny.tokenizer(tiny.CHAT_TEMPLATE))


def job_for(family, folder, text):
    job = JOB | {"model": str(save_any(family, folder / family))}
    if family in SEEING:
        return job | {"data": str(tiny_vision.conversations(folder / "data", 60)), "images.prune_tower": True}
    return job | {"data": str(text), "images.text_only": family == "gemma3"}
