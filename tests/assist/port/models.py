"""Small torch models with switches for the conventions in which two implementations differ."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import ckpt_widgets as cw

WIDTH, HEADS, VOCABULARY = 24, 3, 40


@dataclass(frozen=True)
class Style:
    qkv: str = "apart"  # or "blocks", "heads"
    rotary: str = "halves"  # or "pairs", "complex"
    gate: str = "first"  # or "last", "interleaved"
    bias: bool = True
    norms_heads: bool = False
    gain_offset: float = 0.0
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    first_position: int = 0
    is_tied: bool = False
    # These change what the model computes.
    theta: float = 100.0
    epsilon: float = 1e-6
    is_causal: bool = True
    activation: str = "silu"


class Norm(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.weight = style, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return (
            x
            * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.style.epsilon)
            * (self.weight + self.style.gain_offset)
        )


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.norm1, self.norm2 = style, Norm(style), Norm(style)
        for name, parts in ({"q": 1, "k": 1, "v": 1} if style.qkv == "apart" else {"qkv": 3}).items():
            self.add_module(name, nn.Linear(WIDTH, parts * WIDTH, bias=style.bias))
        self.q_norm, self.k_norm = (nn.RMSNorm(8, 1e-6) if style.norms_heads else nn.Identity() for _ in "qk")
        self.out, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64), nn.Linear(32, WIDTH)

    def forward(self, x):
        style, normed = self.style, self.norm1(x)
        if style.qkv == "heads":
            q, k, v = self.qkv(normed).unflatten(-1, (HEADS, 3, -1)).unbind(-2)
        else:
            parts = (
                self.qkv(normed).chunk(3, -1)
                if style.qkv == "blocks"
                else (self.v(normed), self.k(normed), self.q(normed))[::-1]
            )
            q, k, v = (part.unflatten(-1, (HEADS, -1)) for part in parts)
        q, k, v = (each.transpose(1, 2) for each in (self.rotate(self.q_norm(q)), self.rotate(self.k_norm(k)), v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=style.is_causal, scale=style.attention_scale)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        both = self.up(self.norm2(x))
        gate, value = (both[..., ::2], both[..., 1::2]) if style.gate == "interleaved" else both.chunk(2, -1)
        gate, value = (value, gate) if style.gate == "last" else (gate, value)
        return x + self.down(getattr(functional, style.activation)(gate) * value)

    def rotate(self, x):
        angles = torch.outer(torch.arange(x.shape[1]), self.style.theta ** -(torch.arange(4) / 4))[:, None]
        if self.style.rotary == "complex":
            return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * (1j * angles).exp()).flatten(-2)
        a, b = x.chunk(2, -1) if self.style.rotary == "halves" else (x[..., ::2], x[..., 1::2])
        return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Decoder(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.style = style = Style(**settings)
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(16 + style.first_position, WIDTH)
        self.blocks, self.norm = nn.Sequential(Block(style), Block(style)), Norm(style)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if style.is_tied:
            self.head.weight = self.words.weight

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[1]) + self.style.first_position)
        return self.head(self.norm(self.blocks(self.words(ids) * self.style.embedding_scale + places)))


class Recurrent(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.rnn = kind(6, 8, batch_first=True, **settings)
        self.out = nn.Linear(8 * (1 + self.rnn.bidirectional), 3)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def trained(model):
    """With values in every tensor that tell it from the others."""
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            is_gain = "var" in key or (tensor.ndim == 1 and "bias" not in key and "mean" not in key)
            tensor.copy_(1 + noise.tanh() / 3 if is_gain else noise / max(tensor[0].numel(), 9) ** 0.5)
    return model.eval()


def tokens(seed):
    return torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(seed))


def noise(*shape):
    return lambda seed: torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_ports(source, target, draw, as_source=lambda x: x, as_target=lambda x: x):
    """The port is proven, its rules alone repeat it, and the models agree on a batch that it never saw."""
    converter = cw.port(source, target, as_source(draw(0)), target_inputs=as_target(draw(0)))
    assert converter.verification.ok, converter.verification
    cw.Converter(source, target, converter.rules).load_into(target)
    with torch.no_grad():
        expected, actual = np.asarray(source(as_source(draw(7)))), np.asarray(target(as_target(draw(7))))
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
    return converter
