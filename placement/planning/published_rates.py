"""NVIDIA's figures for its desktop and data centre cards."""

import re
from typing import NamedTuple


class Published(NamedTuple):
    float32_tflops: float
    float16_tflops: float  # dense, with sums in float32
    bus_gb_s: float  # its PCIe link, one way


_CARDS = {
    "GTX 1650": Published(3.0, 3.0, 15.75),
    "RTX 2060": Published(6.5, 25.8, 15.75),
    "RTX 3060": Published(12.7, 25.5, 31.5),
    "RTX 3060 Ti": Published(16.2, 32.4, 31.5),
    "RTX 3070": Published(20.3, 40.6, 31.5),
    "RTX 3080": Published(29.8, 59.5, 31.5),
    "RTX 3090": Published(35.6, 71.2, 31.5),
    "RTX 4060": Published(15.1, 30.2, 15.75),
    "RTX 4060 Ti": Published(22.1, 44.1, 15.75),
    "RTX 4070": Published(29.1, 58.3, 31.5),
    "RTX 4070 Ti": Published(40.1, 80.2, 31.5),
    "RTX 4080": Published(48.7, 97.5, 31.5),
    "RTX 4090": Published(82.6, 165.2, 31.5),
    "RTX 5060 Ti": Published(23.7, 47.4, 31.5),
    "RTX 5070": Published(30.9, 61.7, 63.0),
    "RTX 5070 Ti": Published(43.9, 87.9, 63.0),
    "RTX 5080": Published(56.3, 112.6, 63.0),
    "RTX 5090": Published(104.8, 209.5, 63.0),
    "T4": Published(8.1, 65.0, 15.75),
    "L4": Published(30.3, 121.0, 31.5),
    "A100": Published(19.5, 312.0, 31.5),
    "H100": Published(67.0, 989.0, 63.0),
}


def published_for(card_name: str) -> Published | None:
    """A variant, such as a Super or a laptop's, gets the figures of the card that it is named after."""
    found = [name for name in _CARDS if re.search(rf"\b{name}\b", card_name, re.IGNORECASE)]
    return _CARDS[max(found, key=len)] if found else None
