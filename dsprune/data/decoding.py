"""From an image file's bytes to upright RGB pixels."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Not all that Pillow knows: for some formats it would start another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 80_000_000


class BadImage(Exception):
    """Its message is the cause."""


def decode(content: bytes) -> Image.Image:
    """The first frame, as a viewer shows it on a white page."""
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return in_rgb(image)
    except UnidentifiedImageError as error:
        raise BadImage(f"not {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"over {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # each decoder fails in its own way
        raise BadImage(str(error) or type(error).__name__) from error


def in_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        low, high = (0, 2**16 - 1) if image.mode.startswith("I;16") else (values.min(), values.max())
        image = Image.fromarray(np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
