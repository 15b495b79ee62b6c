"""Quantisations that only another node pack's loader reads."""

import re

from .header import BadHeader, Header

# By a pattern for a tensor's name, the most particular first.
_FORMATS = {
    r"bitsandbytes__nf4$": "NF4 (bitsandbytes)",
    r"bitsandbytes__fp4$": "FP4 (bitsandbytes)",
    r"\.SCB$": "INT8 (bitsandbytes)",
    r"\.wscales$": "SVDQuant (Nunchaku)",
    r"\.qzeros$": "GPTQ or AWQ",
    r"\.W_q$": "HQQ",
    r"\.weight\._data$": "Quanto",
}


def refuse_a_foreign_format(header: Header) -> None:
    names = "\n".join(header.entries)
    if "comfy_quant" in names or "_quantization_metadata" in (header.metadata or {}):
        return
    for pattern, name in _FORMATS.items():
        if re.search(pattern, names, re.MULTILINE):
            way_out = "Use its own pack's loader, or get the model as GGUF, fp8 or 16-bit safetensors"
            raise BadHeader(f"its weights are in the {name} format, which Stagehand does not read", way_out)
