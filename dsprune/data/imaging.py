"""How each kind of model sees an image: the tokens that stand for it, and the pixels for its vision tower.

The processors are transformers' PIL ones, so that nothing depends on whether torchvision is installed.
"""

import math
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import orjson
from PIL import Image

from dsprune import files
from dsprune.data.pictures import Inputs
from dsprune.errors import UserError, blaming

DEFAULT_PIXELS = 512 * 512
COLOUR_SETTINGS = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_PROCESSORS = "preprocessor", "processor"
MAX_ASPECT = 200  # beyond which Qwen's processor refuses


class Shape(NamedTuple):
    grid: tuple[int, int]
    text: str  # that takes the place of the one token which the chat template writes


class Imaging:
    """`settings` are plain JSON, and with `kind` they decide every token and pixel."""

    kind: ClassVar[str]
    token: ClassVar[str]
    brackets: ClassVar[tuple[str, ...]] = ()  # that the chat template puts around the token

    def __init__(self, settings: dict[str, Any], most_bad: float = 0) -> None:
        self.settings, self.most_bad = orjson.loads(orjson.dumps(settings)), most_bad
        self.processor = self.stock()(**self.settings["processor"])

    @staticmethod
    def of(model_folder: Path, max_pixels: int | None, most_bad: float) -> "Imaging | None":
        """None for a model that takes no images. Up to the share `most_bad` of the images may be undecodable."""
        if not (model_folder / "config.json").exists():  # a tokenizer alone
            return None
        with blaming(f"Cannot read the config.json in {model_folder}"):
            config = orjson.loads((model_folder / "config.json").read_bytes())
            if not (kind := MODEL_TYPES.get(config.get("model_type"))):
                return None
        if max_pixels is not None and max_pixels < 1:
            raise UserError(f"the cap on an image's pixels must be at least 1, not {max_pixels}")
        if not 0 <= most_bad <= 1:
            raise UserError(f"the share of images that may be skipped must be from 0 to 1, not {most_bad}")
        if not any((model_folder / f"{name}_config.json").exists() for name in _PROCESSORS):
            raise UserError(f"{model_folder} has no preprocessor_config.json, which says how the model sees images")
        with blaming(f"Cannot read the image processor in {model_folder}"):
            own = kind.stock().from_pretrained(model_folder)
            settings = kind.capped(own, config, max_pixels)
            settings["processor"] |= {name: getattr(own, name) for name in COLOUR_SETTINGS}
            return kind(settings, most_bad)

    @staticmethod
    def restored(kind: str, settings: dict[str, Any]) -> "Imaging":
        return MODEL_TYPES[kind](settings)

    def limit_processor(self, model_folder: Path) -> None:
        """Make the processor in a pruned model's folder show it images as they were when it was pruned and scored."""
        for path in filter(Path.exists, (model_folder / f"{name}_config.json" for name in _PROCESSORS)):
            fields = orjson.loads(path.read_bytes())
            if own := fields if path.stem == "preprocessor_config" else fields.get("image_processor"):
                own |= self.limits()
                files.write_json(path, fields)

    def limits(self) -> dict[str, Any]:
        """The fields of the stock processor's config that hold the cap."""
        raise NotImplementedError

    @staticmethod
    def stock() -> Any:
        raise NotImplementedError

    @staticmethod
    def capped(own: Any, config: dict[str, Any], max_pixels: int | None) -> dict[str, Any]:
        """The settings of the model's own processor under a cap."""
        raise NotImplementedError

    def shape(self, width: int, height: int) -> Shape:
        raise NotImplementedError

    def inputs(self, image: Image.Image) -> Inputs:
        raise NotImplementedError


class Tiled(Imaging):
    """Idefics3 and SmolVLM: square tiles, and then the whole image squeezed into one more."""

    kind, token = "idefics3", "<image>"

    @staticmethod
    def stock() -> Any:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil

    @staticmethod
    def capped(own: Any, config: dict[str, Any], max_pixels: int | None) -> dict[str, Any]:
        tile, longest = own.max_image_size["longest_edge"], own.size["longest_edge"]
        tiles = max(1, min(math.isqrt(max_pixels or 0), longest) // tile) if own.do_image_splitting else 1
        # Where the config is silent, these are transformers' defaults.
        patch, merged = config.get("vision_config", {}).get("patch_size", 32), config.get("scale_factor", 2)
        processor = {
            "do_image_splitting": tiles > 1,
            "size": {"longest_edge": tiles * tile if tiles > 1 else longest},
            "max_image_size": {"longest_edge": tile},
        }
        return {"max_pixels": (tiles * tile) ** 2, "tile_side": tile // patch // merged, "processor": processor}

    def limits(self) -> dict[str, Any]:
        return {name: self.settings["processor"][name] for name in ("do_image_splitting", "size")}

    def shape(self, width: int, height: int) -> Shape:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        side, edge = self.settings["tile_side"], "<fake_token_around_image>"
        tile = self.token * side**2
        lines = "".join(
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        whole = f"{edge}<global-img>{tile}{edge}"
        return Shape(((rows * columns + 1) * side, side), f"{lines}\n{whole}" if lines else whole)

    def inputs(self, image: Image.Image) -> Inputs:
        made = self.processor([[image]], return_tensors="pt")
        return {"pixel_values": made["pixel_values"], "pixel_attention_mask": made["pixel_attention_mask"].bool()}


class Native(Imaging):
    """Qwen2.5-VL: the image keeps its proportions, and a token stands for a square of patches."""

    kind, token, brackets = "qwen2_5_vl", "<|image_pad|>", ("<|vision_start|>", "<|vision_end|>")

    @staticmethod
    def stock() -> Any:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        return Qwen2VLImageProcessorPil

    @staticmethod
    def capped(own: Any, config: dict[str, Any], max_pixels: int | None) -> dict[str, Any]:
        most = max(min(max_pixels or DEFAULT_PIXELS, own.size["longest_edge"]), (own.patch_size * own.merge_size) ** 2)
        processor = {name: getattr(own, name) for name in ("patch_size", "temporal_patch_size", "merge_size")}
        return {"max_pixels": most, "min_pixels": min(own.size["shortest_edge"], most), "processor": processor}

    def limits(self) -> dict[str, Any]:
        least, most = self.settings["min_pixels"], self.settings["max_pixels"]
        return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}

    @property
    def side(self) -> int:
        return self.processor.patch_size * self.processor.merge_size

    def shape(self, width: int, height: int) -> Shape:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        least, most = self.settings["min_pixels"], self.settings["max_pixels"]
        sizes = smart_resize(min(height, MAX_ASPECT * width), min(width, MAX_ASPECT * height), self.side, least, most)
        rows, columns = (size // self.side for size in sizes)
        # Rounding a thin image's short edge up to a whole token can pass the cap.
        allowed = most // self.side**2
        if rows > columns:
            rows = min(rows, allowed // columns)
        else:
            columns = min(columns, allowed // rows)
        return Shape((rows, columns), self.token * (rows * columns))

    def inputs(self, image: Image.Image) -> Inputs:
        rows, columns = self.shape(*image.size).grid
        resized = image.resize((columns * self.side, rows * self.side), self.processor.resample)
        return dict(self.processor([resized], do_resize=False, return_tensors="pt"))


MODEL_TYPES: dict[str, type[Imaging]] = {"idefics3": Tiled, "smolvlm": Tiled, "qwen2_5_vl": Native}
