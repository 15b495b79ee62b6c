"""Plain torch code gives the same result in slices, whatever it does to its tensors."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from comfyui_stagehand.placement.slices.evaluator import Caller, Evaluator, Slices
from comfyui_stagehand.placement.slices.expression import CannotSlice
from comfyui_stagehand.placement.slices.layer_calls import SlicedLayer
from comfyui_stagehand.placement.slices.shelf import Shelf
from comfyui_stagehand.placement.slices.sliced_pass import SlicedPass

CPU = torch.device("cpu")
WIDTH, HEADS = 24, 4
WAYS = [Slices(2), Slices(7), Slices(5, True), Slices(5, True, 2), Slices(64, True, 3)]


class Log(Caller):
    def __init__(self):
        self.events = []

    def hold(self, layer):
        self.events.append(("hold", layer))

    def let_go(self, layer):
        self.events.append(("let go", layer))


def in_slices(function, *args, slices=WAYS[1], caller=None):
    modules = function.named_modules() if isinstance(function, nn.Module) else ()
    kinds = nn.Linear | nn.Conv2d
    layers = [SlicedLayer(name, each, True, True) for name, each in modules if isinstance(each, kinds)]
    evaluator = Evaluator(slices, CPU, caller or Caller(), Shelf(CPU) if slices.in_ram else None)
    with torch.inference_mode():
        return SlicedPass(evaluator, layers).run(function, args, {}), evaluator.obstacles


def whole(function, *args):
    with torch.inference_mode():
        return function(*(each.clone() for each in args))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.extra = extra

    def forward(self, x, mask):
        q, k, v = (
            self.qkv(functional.layer_norm(x, [WIDTH])).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        x += self.out(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return self.extra(x + self.down(functional.gelu(self.up(x))))


class Transformer(nn.Module):
    def __init__(self, extra=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Conv2d(2, WIDTH, 2, 2), nn.Linear(WIDTH, 8)
        self.blocks = nn.ModuleList(Block(extra) for _ in range(3))
        self.double()

    def forward(self, latent, text, mask=None):
        x = torch.cat([text, self.embed(latent).flatten(2).transpose(1, 2)], 1)
        for block in self.blocks:
            x = block(x, mask)
        return functional.pixel_shuffle(self.head(x[:, text.shape[1] :]).mT.unflatten(2, (7, 11)), 2)


def inputs(batch=1):
    return noise(batch, 2, 14, 22), noise(batch, 5, WIDTH, seed=1)


@pytest.mark.parametrize("slices", WAYS, ids=str)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("mask", [None, (82, 82), (1, 1, 1, 82), (1, HEADS, 82, 82)], ids=str)
def test_a_transformer_gives_the_whole_result_and_needs_nothing_whole(slices, batch, mask):
    model, args = Transformer(), (*inputs(batch), *([noise(*mask)] if mask else []))
    found, obstacles = in_slices(model, *args, slices=slices)
    torch.testing.assert_close(found, whole(model, *args))
    assert obstacles == {}


def test_no_layer_sees_more_than_a_slice_and_each_is_held_once():
    model, rows, log = Transformer(), [], Log()
    for module in model.blocks.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda module, args, result: rows.append(result.shape[1]))
    in_slices(model, *inputs(), caller=log)
    assert max(rows) == 12
    held = [layer for event, layer in log.events if event == "hold"]
    assert len(held) == len(set(held)) == 14 and len(log.events) == 28
    assert log.events.index(("let go", "blocks.0.down")) < log.events.index(("hold", "blocks.1.qkv"))


def test_a_latent_that_is_copied_into_a_buffer_is_still_sliced():
    class Padded(Transformer):
        def forward(self, latent, text):
            buffer = torch.zeros(latent.shape, dtype=latent.dtype)
            buffer[:, :, 1:] = latent[:, :, 1:]
            return super().forward(buffer, text)

    model, rows = Padded(), []
    expected = whole(model, *inputs())
    model.blocks[0].up.register_forward_hook(lambda module, args, result: rows.append(result.shape[1]))
    torch.testing.assert_close(in_slices(model, *inputs())[0], expected)
    assert max(rows) == 12


def test_a_fused_projection_computes_each_feature_once():
    model, features = Transformer(), []
    model.blocks[1].qkv.register_forward_hook(lambda module, args, result: features.append(result.numel()))
    in_slices(model, *inputs())
    assert sum(features) == 82 * 3 * WIDTH


def modulated_by_position(x):
    x[:, :30] *= 2
    x[:, 41:, 3:9] += x[:, :41, :6]
    return x


def scattered(x):
    x[:, torch.tensor([3, 50])] = 1.0
    return x


def through_a_buffer(x):
    out = torch.empty_like(x)
    for start in range(0, 82, 20):
        out[:, start : start + 20] = x[:, start : start + 20].tanh()
    return out


def with_a_real_tensor_that_changes(x):
    scale = torch.ones(WIDTH, dtype=x.dtype)
    x = x * scale
    scale += 1
    return x / scale


def into_a_real_tensor(x):
    text = torch.zeros(1, 5, WIDTH, dtype=x.dtype)
    text += x[:, :5]
    return x + text.mean()


def as_complex(x):
    turned = torch.view_as_complex(x.unflatten(2, (-1, 2))) * torch.polar(*noise(2, 82, 12))
    return torch.view_as_real(turned).flatten(2)


FOLLOWED = [
    modulated_by_position,
    through_a_buffer,
    with_a_real_tensor_that_changes,
    into_a_real_tensor,
    as_complex,
    lambda x: x + torch.view_as_complex(torch.stack([x, -x], -1)).real,
    lambda x: x[0, :, :8].repeat(1, 1, 3) + x,
    lambda x: x * noise(1, 2, WIDTH).repeat_interleave(41, dim=1),
    lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(2),
    lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)),
    lambda x: (x.reshape(-1, WIDTH) @ noise(WIDTH, WIDTH)).view_as(x).softmax(-1),
]
MIXING = [
    scattered,
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x.softmax(1),
    lambda x: x.roll(3, 1),
    lambda x: x if torch.equal(x, x + 1) else -x,
    lambda x: x / x.abs().max().item(),
    lambda x: x + x @ (x.mT @ x).softmax(-1),
    lambda x: x + x.unflatten(1, (2, 41)).transpose(1, 2).flatten(1, 2).flip(1),
    lambda x: x + functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0],
]


@pytest.mark.parametrize("slices", [Slices(7), Slices(5, True, 2)], ids=str)
@pytest.mark.parametrize("extra", [*FOLLOWED, *MIXING], ids=range(len(FOLLOWED) + len(MIXING)))
def test_whatever_a_block_does_the_result_is_the_whole_one(extra, slices):
    model = Transformer(extra)
    found, obstacles = in_slices(model, *inputs(), slices=slices)
    torch.testing.assert_close(found, whole(model, *inputs()))
    assert not (obstacles and extra in FOLLOWED)


def test_what_needs_all_tokens_is_named_with_the_layer_before_it():
    assert in_slices(Transformer(lambda x: x.roll(3, 1)), *inputs())[1] == {"roll": "blocks.0.down"}


def test_a_tensor_that_is_kept_beyond_the_pass_has_its_values():
    def kept_by(run):
        kept = []
        run(Transformer(lambda x: kept.append(x[:, 5:].clone()[0, ::2]) or x), *inputs())
        return [each + 0 for each in kept]

    torch.testing.assert_close(kept_by(in_slices), kept_by(whole))


def test_a_kernel_that_takes_an_address_is_stopped():
    with pytest.raises(CannotSlice, match="reads a tensor's memory"):
        in_slices(Transformer(lambda x: x.data_ptr()), *inputs())
    with pytest.raises(RuntimeError, match="data pointer"):
        in_slices(Transformer(torch._C.TensorBase.data_ptr), *inputs())


def test_a_layer_under_autocast_computes_in_the_dtype_that_was_asked_for():
    class Autocast(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.layer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            x = self.embed(x)
            with torch.autocast("cpu", torch.bfloat16):
                return self.layer(x)

    model, x = Autocast(), noise(1, 40, WIDTH).float()
    found, obstacles = in_slices(model, x)
    torch.testing.assert_close(found, whole(model, x))
    assert obstacles == {"a layer under autocast": "layer"}


def test_a_fused_projection_that_cannot_be_narrowed_is_stopped():
    model = Transformer()
    layer = model.blocks[1].qkv
    layer.forward = lambda x: x @ layer.weight.T
    with pytest.raises(CannotSlice, match="another shape"):
        in_slices(model, *inputs())


def test_the_modules_are_as_they_were_after_an_error():
    model = Transformer(lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        in_slices(model, *inputs())
    assert not any("_call_impl" in vars(module) for module in model.modules())


def random_view(x, chance):
    axis = chance.randrange(x.ndim)
    size = x.shape[axis]
    factor = chance.choice([each for each in range(1, size + 1) if not size % each])
    start = chance.randrange(size)
    choices = [
        lambda: x.transpose(axis, chance.randrange(x.ndim)),
        lambda: x.unflatten(axis, (factor, -1)),
        lambda: x.flatten(axis, min(axis + 1, x.ndim - 1)),
        lambda: x.reshape(factor, -1),
        lambda: x.narrow(axis, start, chance.randint(1, size - start)),
        lambda: x.select(axis, start - size) if x.ndim > 1 else x,
        lambda: x.chunk(2, axis)[-1],
        lambda: x.contiguous(),
    ]
    return chance.choice(choices)()


@pytest.mark.parametrize("seed", range(4))
def test_reads_and_writes_through_random_views_are_torchs_own(seed):
    for case in range(20 * seed, 20 * seed + 20):

        def program(x, case=case):
            chance, tensors = random.Random(case), [x * 1]
            for _ in range(8):
                tensors.append(random_view(chance.choice(tensors[-2:]), chance))
                if chance.random() < 0.3:
                    tensors[-1].mul_(2).add_(1)
            return [each + 0 for each in tensors]

        x = noise(2, 6, 4, 9)
        torch.testing.assert_close(in_slices(program, x, slices=Slices(2 + case % 5))[0], whole(program, x))
