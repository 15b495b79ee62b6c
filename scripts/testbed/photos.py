"""Reads a photograph of any kind as upright sRGB, at a size that a VAE takes in modest time."""

import contextlib
import io
import math
from importlib import resources
from pathlib import Path

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

SAMPLE_CREDIT = "Photograph: Eileen Collins, by NASA, public domain, from scikit-image."
AREA = 384 * 384
MOST_ASPECT = 2  # a longer photograph is cropped, since a thin strip has no room for bands or tiles
LATENT_PIXELS = 8

# Pillow's default refuses the 200 megapixels of some phones.
Image.MAX_IMAGE_PIXELS = 250_000_000


class PhotoError(Exception):
    """The message is for the user and gives the way out."""


def sample_path() -> Path:
    """It ships inside scikit-image's wheel, so nothing is downloaded."""
    return Path(str(resources.files("skimage") / "data" / "astronaut.png"))


def read_photo(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            side = math.isqrt(AREA * MOST_ASPECT)
            file.draft(None, (side, side))  # a large JPEG is then decoded at a fraction of its size
            photo = _as_srgb(ImageOps.exif_transpose(file))
    except UnidentifiedImageError:
        raise PhotoError(f"{path} is not a picture that Pillow reads. Export it as JPEG or PNG.") from None
    except Image.DecompressionBombError:
        raise PhotoError(f"{path} has too many pixels to be read. Export a smaller copy.") from None
    except (OSError, ValueError, SyntaxError) as error:  # Pillow's decoders raise all three
        raise PhotoError(f"{path} cannot be read ({error}). Export it again as JPEG or PNG.") from None
    fitted = ImageOps.fit(photo, _working_size(photo), Image.Resampling.LANCZOS)
    fitted.info.clear()  # a profile or an orientation would be applied a second time
    return fitted


def _working_size(photo: Image.Image) -> tuple[int, int]:
    aspect = min(max(photo.width / photo.height, 1 / MOST_ASPECT), MOST_ASPECT)
    width, height = math.sqrt(AREA * aspect), math.sqrt(AREA / aspect)
    return round(width / LATENT_PIXELS) * LATENT_PIXELS, round(height / LATENT_PIXELS) * LATENT_PIXELS


def _as_srgb(photo: Image.Image) -> Image.Image:
    profile = photo.info.get("icc_profile")
    # `convert` would clip deep greys at 255, not scale them.
    if photo.mode.startswith("I"):
        photo = photo.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    elif photo.mode == "F":
        photo = photo.point(lambda value: value * 255 + 0.5).convert("L")
    if photo.has_transparency_data:
        white = Image.new("RGBA", photo.size, "white")
        photo = Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")
    if profile:
        # Viewers too ignore a profile that is broken or is for another mode.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            photo = ImageCms.profileToProfile(photo, io.BytesIO(profile), srgb, outputMode="RGB") or photo
    return photo.convert("RGB")
