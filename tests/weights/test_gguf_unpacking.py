"""GGUF blocks unpack to what the format's own package gives."""

import gguf
import numpy as np
import pytest
import torch

from comfyui_stagehand.placement.weights.deferring import placeholders
from comfyui_stagehand.placement.weights.file import WeightFile
from comfyui_stagehand.placement.weights.header import Packing
from comfyui_stagehand.placement.weights.unpacking import unpack
from testbed import gguf_files
from testbed.gguf_files import PACKED_TYPES, random_blocks

Type = gguf.GGMLQuantizationType


@pytest.mark.parametrize("kind", PACKED_TYPES)
def test_each_type_equals_the_packages_dequantisation(cards, kind):
    packing = Packing(kind, *gguf.GGML_QUANT_SIZES[Type[kind]])
    blocks = random_blocks(kind, (1 << 20) // packing.block_values + 3, np.random.default_rng(7))
    expected = torch.from_numpy(gguf.quants.dequantize(blocks, Type[kind])).view(-1)
    packed = torch.from_numpy(blocks).view(-1).to("cuda" if cards else "cpu")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        found = unpack(packed, packing, dtype)
        assert found.device == packed.device and torch.equal(found.cpu(), expected.to(dtype))
    assert torch.equal(packed.cpu(), torch.from_numpy(blocks).view(-1)) and expected.std() > 0.5


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_1"])
def test_a_files_tensors_read_back_whole_and_in_pieces(tmp_path, kind):
    stored = gguf.quants.quantize(np.random.default_rng(1).standard_normal((5, 96), np.float32), Type[kind])
    writer = gguf.GGUFWriter(tmp_path / "one.gguf", "flux")
    writer.add_tensor("a", stored, raw_dtype=Type[kind])
    gguf_files.finish(writer)
    expected = torch.from_numpy(np.array(gguf.quants.dequantize(stored, Type[kind])))
    tensor = placeholders(WeightFile(str(tmp_path / "one.gguf"), "one"))["a"]
    piece = torch.empty(70, dtype=tensor.dtype)
    tensor.source.read_into(piece, 45)
    assert torch.equal(tensor.read().float(), expected) and torch.equal(
        piece.float(), expected.view(-1)[45:115]
    )
