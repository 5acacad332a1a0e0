"""torch models against Paddle's own. Each is kept only once both give the same output."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
import torch
import torchvision
import transformers as hf
from torch import nn

from benchmarks.pairs.pair import Pair, StateDict, renamed
from benchmarks.pairs.timm_ports import split, trained

_NORMS = (("running_mean", "_mean"), ("running_var", "_variance"))


def paddle_pairs() -> Iterator[Pair]:
    images, tokens = torch.randn(1, 3, 32, 32), torch.randn(1, 5, 32)
    vision = paddle.vision.models
    yield _port(
        "resnet",
        torchvision.models.resnet18(num_classes=10),
        vision.resnet18(num_classes=10),
        images,
    )
    yield _port(
        "mobilenet",
        torchvision.models.mobilenet_v2(num_classes=10, width_mult=0.5),
        vision.mobilenet_v2(num_classes=10, scale=0.5),
        images,
    )
    yield _port(
        "encoder",
        nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 80, batch_first=True), 3, nn.LayerNorm(32)),
        paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(32, 4, 80), 3, paddle.nn.LayerNorm(32)),
        tokens,
    )
    yield _port("mlp", _mlp(nn), _mlp(paddle.nn), torch.randint(0, 50, (1, 5)))
    config = hf.BertConfig(hidden_size=32, num_hidden_layers=3, num_attention_heads=4, intermediate_size=80)
    config._attn_implementation = "eager"
    yield _port(
        "bert",
        hf.models.bert.modeling_bert.BertEncoder(config),
        paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(32, 4, 80, activation="gelu"), 3),
        tokens,
        ("^layer", "layers"),
        (r"attention\.self\.(\w)\w+", r"self_attn.\1_proj"),
        (r"attention\.output\.dense", "self_attn.out_proj"),
        (r"attention\.output\.LayerNorm", "norm1"),
        (r"output\.LayerNorm", "norm2"),
        (r"intermediate\.dense", "linear1"),
        (r"output\.dense", "linear2"),
    )


def _mlp(layers: Any) -> Any:
    linears = [layers.Linear(16, 24), layers.Linear(24, 24), layers.Linear(24, 24), layers.Linear(24, 4)]
    return layers.Sequential(layers.Embedding(50, 16), *(part for one in linears for part in (one, layers.Tanh())))


def _port(name: str, ours: nn.Module, theirs: Any, inputs: torch.Tensor, *names: tuple[str, str]) -> Pair:
    source = trained(ours)
    parts = split(source, "in_proj_", ["q_proj.", "k_proj.", "v_proj."])
    converted: StateDict = renamed(parts, *_NORMS, *names)
    for path, layer in theirs.named_sublayers():
        if isinstance(layer, paddle.nn.Linear):
            converted[f"{path}.weight"] = converted[f"{path}.weight"].T.contiguous()
    expected = {key: converted[key] for key in theirs.state_dict()}
    theirs.set_state_dict({key: value.numpy() for key, value in expected.items()})
    theirs.eval()
    output = ours(inputs)
    reference = output if isinstance(output, torch.Tensor) else output[0]
    result = theirs(paddle.to_tensor(inputs.numpy())).numpy()
    np.testing.assert_allclose(result, reference.detach().numpy(), rtol=1e-3, atol=1e-3)
    return Pair(f"paddle/{name}", source, expected)
