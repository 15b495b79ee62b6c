"""Other families than SD 1.5, Flux and Wan 2.1, and LTX-2's checkpoint taken apart."""

import json

import pytest
import torch

from comfyui_stagehand.placement.units import MIB
from harness import call
from jobs import DISK, add_config, add_loader, bytes_read
from plans import described, plan, stage
from testbed import architectures, families, models, workflows
from testbed.families import FAMILIES
from testbed.graphs import Graph
from testbed.random_weights import write_safetensors, write_sparse

pytestmark = pytest.mark.cpu_only

SMALL = ["SD3", "Qwen-Image", "Wan 2.2", "HunyuanVideo", "LTX"]
NAME = "family.safetensors"


def sampling(family, staged, file=NAME):
    graph = Graph()
    if staged:
        model = add_loader(graph, [file], DISK)[0]
    else:
        model = graph.add("UNETLoader", unet_name=file, weight_dtype="default")[0]
    text = graph.add(
        "TestbedConditioning", seed=1, tokens=8, width=family.text_width, extras=json.dumps(family.extras)
    )
    latent = graph.add("TestbedLatent", shape=" ".join(map(str, family.latent)))[0]
    kind = "StagehandSampler" if staged else "KSampler"
    return graph, workflows.add_sampler(graph, kind, model, text[0], text[0], latent, 1, 1.0)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_model_equals_stock_and_responds_to_its_weights(comfy, name):
    family = FAMILIES[name]
    layout = models.in_dtype(families.shapes_of(family), torch.bfloat16)
    write_safetensors(comfy.scratch("diffusion_models", NAME), layout, seed=1)
    graph, latent = sampling(family, staged=True)
    assert stage(plan(graph, latent), "sample")["estimate"] == "traced"
    found = comfy.digest(graph, latent)
    assert found == comfy.digest(*sampling(family, staged=False))
    write_safetensors(comfy.scratch("diffusion_models", NAME), layout, seed=2)
    assert comfy.digest(graph, latent) != found


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in SMALL])
def test_a_sparse_model_is_loaded_and_planned(comfy, name):
    family, path = FAMILIES[name], comfy.scratch("diffusion_models", NAME)
    write_sparse(path, models.in_dtype(families.shapes_of(family), torch.bfloat16))
    found = plan(*sampling(family, staged=True), machine=described("one-24gb"))
    assert found["valid"] and stage(found, "sample")["estimate"] == "traced"
    assert found["components"][0]["weights_mb"] == pytest.approx(path.stat().st_size / MIB, rel=0.01)
    graph = Graph()
    model = comfy.run(graph, add_loader(graph, [NAME], DISK)[0])
    assert type(model.model.model_config).__name__ == family.model_class and bytes_read() < MIB


def test_diffusers_names_are_converted_without_reading_the_model(comfy):
    import comfy.utils as utilities

    shapes, renamed = families.shapes_of(FAMILIES["SD3"]), {}
    for name, target in utilities.mmdit_to_diffusers({"depth": 2, "num_blocks": 2}).items():
        own, part = (target, None) if isinstance(target, str) else target[:2]
        if own in shapes:
            renamed[name] = (part[2], *shapes[own][1:]) if part else shapes[own]
    write_safetensors(comfy.scratch("diffusion_models", NAME), models.in_dtype(renamed, torch.bfloat16))
    graph = Graph()
    comfy.run(graph, add_loader(graph, [NAME], DISK)[0])
    assert "transformer_blocks.0.attn.to_q.weight" in renamed and bytes_read() == 0
    assert comfy.digest(*sampling(FAMILIES["SD3"], True)) == comfy.digest(*sampling(FAMILIES["SD3"], False))


@pytest.fixture
def ltx2(comfy):
    """A checkpoint with a small audio VAE of random weights. The other parts are there to be told apart."""
    from comfy import supported_models

    if not hasattr(supported_models, "LTXAV"):
        pytest.skip("this ComfyUI has no LTX-2")
    from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
    from comfy.ldm.lightricks.vae.causal_audio_autoencoder import CausalAudioAutoencoder

    audio = CausalAudioAutoencoder.get_default_config(None)
    vocoder = {
        "upsample_initial_channel": 64,
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3, 5]],
    }
    metadata = {"config": json.dumps({"audio_vae": audio, "vocoder": vocoder})}
    parts = architectures.shapes_of(lambda: AudioVAE(metadata))
    seeds = {
        "adaln_single.emb.timestep_embedder.linear_1.bias": (384,),
        "audio_adaln_single.linear.weight": (1, 1),
        "transformer_blocks.0.attn2.to_k.weight": (384, 384),
    }
    diffusion = families.shapes_of(families.Family("LTXAV", seeds, 0, ()))
    shapes = {name.replace("autoencoder.", "audio_vae.", 1): shape for name, shape in parts.items()}
    shapes |= {f"model.diffusion_model.{name}": shape for name, shape in diffusion.items()}
    return shapes, metadata


def test_ltx2s_audio_vae_is_taken_from_its_checkpoint(comfy, ltx2):
    shapes, metadata = ltx2
    shapes = {name: shape for name, shape in shapes.items() if "embeddings_connector" not in name}
    write_safetensors(
        comfy.scratch("checkpoints", NAME), models.in_dtype(shapes, torch.bfloat16), 1, metadata
    )

    def decode(staged):
        graph = Graph()
        if staged:
            vae = add_loader(graph, [add_config(graph, NAME, DISK, part="audio_vae")])[2]
        else:
            vae = graph.add("LTXVAudioVAELoader", ckpt_name=NAME)
        latent = call(graph, graph.add("TestbedLatent", shape="1 8 3 16"), dict)
        return graph, graph.add("LTXVAudioVAEDecode", samples=latent, audio_vae=vae)

    assert comfy.digest(*decode(staged=True)) == comfy.reference(*decode(staged=False))


def test_ltx2s_text_encoder_joins_gemma_and_a_part_of_the_checkpoint(comfy, ltx2):
    from comfy.text_encoders.llama import Gemma3_12B

    shapes, metadata = ltx2
    projection = {"text_embedding_projection.aggregate_embed.weight": (3840, 3840 * 49)}
    layout = models.in_dtype(shapes | projection, torch.bfloat16)
    write_sparse(comfy.scratch("checkpoints", NAME), layout, metadata=metadata)
    gemma = architectures.shapes_of(
        lambda: Gemma3_12B({}, torch.float32, "meta", architectures.eager_operations())
    )
    path = comfy.scratch("text_encoders", "gemma.safetensors")
    write_sparse(path, models.in_dtype(gemma, torch.bfloat16), {"spiece_model": models.small_tokenizer()})

    graph = Graph()
    clip = add_loader(graph, ["gemma.safetensors", add_config(graph, NAME, part="text_encoder")])[1]
    found = plan(graph, graph.add("CLIPTextEncode", clip=clip, text="a fox"), machine=described("one-24gb"))
    (component,) = found["components"]
    assert (
        found["valid"] and component["weights_mb"] >= (path.stat().st_size + 3840 * 3840 * 49 * 2) / MIB - 1
    )
    assert type(comfy.run(graph, clip).cond_stage_model).__name__.startswith("LTXAVTEModel")
    assert bytes_read() < MIB
