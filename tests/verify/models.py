"""One small transformer in two layouts."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS = 16, 4
RULES = """\
^layers -> blocks
ln_a -> norm1
ln_b -> norm2
mix.qkv -> attn.{q,k,v} | split 0 groups=4
mix.proj.kernel -> attn.out.weight | transpose
mix.proj -> attn.out
"""


def attend(q, k, v):
    return functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel, self.bias = nn.Parameter(torch.empty(WIDTH, WIDTH)), nn.Parameter(torch.empty(WIDTH))

    def forward(self, x):
        return x @ self.kernel + self.bias


class FusedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_a, self.ln_b, self.ffn = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), feed_forward()
        self.mix = nn.ModuleDict({"qkv": nn.Linear(WIDTH, 3 * WIDTH), "proj": Dense()})

    def forward(self, x):
        q, k, v = self.mix.qkv(self.ln_a(x)).unflatten(-1, (HEADS, 3, -1)).unbind(-2)
        x = x + self.mix.proj(attend(q, k, v).flatten(-2))
        return x + self.ffn(self.ln_b(x))


class SeparateBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.ffn = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), feed_forward()
        self.attn = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "v", "out")})

    def forward(self, x):
        normed = self.norm1(x)
        q, k, v = (self.attn[name](normed).unflatten(-1, (HEADS, -1)) for name in "qkv")
        x = x + self.attn.out(attend(q, k, v).flatten(-2))
        return x + self.ffn(self.norm2(x))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(24, WIDTH))


def build(name, block):
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(20, WIDTH))
    model.add_module(name, nn.Sequential(block(), block()))
    model.add_module("head", nn.Linear(WIDTH, 20, bias=False))
    model.head.weight = model.embed.weight
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model
