"""Draws pictures side by side, each above its amplified difference from a reference."""

from collections.abc import Mapping

import torch
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.functional import to_pil_image

from .testbed_nodes import psnr

GAIN = 8
GAP, LINE, FONT_SIZE = 8, 26, 19  # pixels


def draw(pictures: Mapping[str, torch.Tensor], reference: str, footer: str) -> Image.Image:
    """Keys are captions of two lines. Pictures have channels last, and values from 0 to 1."""
    expected = pictures[reference]
    height, width, _ = expected.shape
    first_top = GAP + 2 * LINE
    second_top = first_top + height + GAP + LINE
    footer_top = second_top + height + GAP
    size = (GAP + len(pictures) * (width + GAP), footer_top + LINE * len(footer.splitlines()) + GAP)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(FONT_SIZE)

    def write(text: str, left: int, top: int) -> None:
        for number, line in enumerate(text.splitlines()):
            pen.text((left, top + number * LINE), line, "black", font)

    for column, (caption, picture) in enumerate(pictures.items()):
        left = GAP + column * (width + GAP)
        write(caption, left, GAP)
        sheet.paste(_as_image(picture), (left, first_top))
        distance = f"{psnr(picture, expected):.1f} dB from the reference"
        write("The reference" if caption == reference else distance, left, second_top - LINE)
        sheet.paste(_as_image((picture - expected).abs() * GAIN), (left, second_top))
    write(footer, GAP, footer_top)
    return sheet


def _as_image(picture: torch.Tensor) -> Image.Image:
    image: Image.Image = to_pil_image((picture.clamp(0, 1) * 255).round().byte().movedim(-1, 0))
    return image
