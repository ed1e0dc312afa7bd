"""The image encoder and its projector, as the file that llama.cpp takes with --mmproj."""

from typing import Any

import torch

from dsprune.errors import UserError
from dsprune.export.gguf.file import File, Stored, matrix_dtype
from dsprune.export.gguf.serving import QUANTIZATION_BLOCK
from dsprune.export.gguf.targets import PROJECTORS, has_projector
from dsprune.export.image_processor import image_settings
from dsprune.models.source import ModelSource
from dsprune.units.padding import pad_model

_OFFSET_NORM = "mm.soft_emb_norm.weight"
# Applied in turn to a name inside one of the tower's modules.
_RENAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "encoder.layers": "v.blk",
    "layer_norm": "ln",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "post_layernorm": "v.post_ln",
    "modality_projection.proj": "mm.model.fc",
    "mm_input_projection_weight": "mm.input_projection.weight",
    "mm_soft_emb_norm.weight": _OFFSET_NORM,
}


class Projector:
    def __init__(self, model: ModelSource) -> None:
        config = model.architecture.config
        if not has_projector(model.architecture):
            raise UserError("Only the image encoders of SmolVLM and Gemma 3, with GELU, can be written as GGUF.")
        self._model, self._tower, self._kind = model, config.vision_config, PROJECTORS[config.model_type]
        self._processor = self._read_processor()
        self.image_size: int = self._tower.image_size
        self.mean, self.std = ([float(each) for each in self._processor[f"image_{key}"]] for key in ("mean", "std"))
        self.file = File("clip", matrix_dtype(model), self._metadata(), self._tensors())

    def _read_processor(self) -> dict[str, Any]:
        folder = self._model.folder
        if not (settings := image_settings(folder)):
            raise UserError(f"{folder} has no preprocessor_config.json, which the image encoder needs.")
        if not settings.get("do_rescale", True) or abs(settings.get("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
            raise UserError(f"The image processor in {folder} does not divide colours by 255, as llama.cpp does.")
        if not settings.get("do_normalize", True):
            return settings | {"image_mean": [0] * 3, "image_std": [1] * 3}
        return {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | settings

    def _metadata(self) -> dict[str, Any]:
        tower, config = self._tower, self._model.architecture.config
        keys = {
            "embedding_length": tower.hidden_size,
            "feed_forward_length": tower.intermediate_size,  # llama.cpp goes by each layer's tensors
            "block_count": tower.num_hidden_layers,
            "attention.head_count": tower.num_attention_heads,
            "attention.layer_norm_epsilon": float(tower.layer_norm_eps),
            "projection_dim": self._model.architecture.hidden_size,
            "image_size": self.image_size,
            "patch_size": tower.patch_size,
            "image_mean": self.mean,
            "image_std": self.std,
        }
        if self._kind == "gemma3":
            keys["projector.scale_factor"] = self.image_size // tower.patch_size // int(config.mm_tokens_per_image**0.5)
        else:
            keys["projector.scale_factor"] = config.scale_factor
            whole = self._processor.get("size", {}).get("longest_edge", self.image_size)
            keys["preproc_image_size"] = whole if self._processor.get("do_image_splitting", True) else self.image_size
        general = {"general.type": "mmproj", "clip.has_vision_encoder": True, "clip.use_gelu": True}
        return general | {"clip.projector_type": self._kind} | {f"clip.vision.{key}": keys[key] for key in keys}

    def _tensors(self) -> list[Stored]:
        own = self._model.architecture
        # llama.cpp takes an FFN as wide as the encoder for an old file's, and swaps its matrices.
        widths = [width + QUANTIZATION_BLOCK * (width in (0, self._tower.hidden_size)) for width in own.vision_ffn]
        model, stored = pad_model(self._model, own.layers, widths), []
        for name in model.architecture.tower_names:
            renamed, weights = name.split(".", 2)[2], model.weights
            if renamed.startswith("head."):  # SigLIP's pooling, which no language model reads
                continue
            for old, new in _RENAMES.items():
                renamed = renamed.replace(old, new)
            if renamed == _OFFSET_NORM:
                weights = weights.changed({name: lambda weight: weight.float() + 1})
            is_matrix = len(weights.shapes[name]) == 2 and renamed.startswith(("v.blk", "mm.model"))
            stored.append(Stored(renamed, matrix_dtype(model, name) if is_matrix else torch.float32, weights, [name]))
        return stored
