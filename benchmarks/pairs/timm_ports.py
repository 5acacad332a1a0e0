"""Ports between two real implementations. Each is kept only once both models give the same output."""

from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
import transformers as hf
from torch import nn

from benchmarks.pairs.pair import Pair, StateDict, renamed

_VIT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "image_size": 32, "patch_size": 8}
_TIMM_VIT = {"embed_dim": 32, "depth": 3, "num_heads": 4, "img_size": 32, "patch_size": 8, "num_classes": 10}


def timm_pairs() -> Iterator[Pair]:
    yield from (_resnet("resnet18", "basic", [2, 2, 2, 2]), _resnet("resnet26", "bottleneck", [1, 3, 2, 1]))
    yield from (_convnext(), _convnext_v2(), _deit(), _swin(), _regnet(), _poolformer(), _mobilenet())


def trained(model: nn.Module) -> StateDict:
    """Gives the model random values that keep its outputs finite, and returns them."""
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator) / max(tensor[0].numel(), 25) ** 0.5
            tensor.copy_(noise + (tensor.ndim == 1 and not key.endswith(("bias", "mean"))))
    return {key: tensor.clone() for key, tensor in model.eval().state_dict().items()}


def split(tensors: StateDict, whole: str, parts: list[str]) -> StateDict:
    result = {}
    for key, tensor in tensors.items():
        pieces = zip(parts, tensor.chunk(len(parts)), strict=True) if whole in key else [(whole, tensor)]
        result |= {key.replace(whole, part): piece for part, piece in pieces}
    return result


def _port(name: str, ours: nn.Module, theirs: nn.Module, convert: Callable[[StateDict], StateDict]) -> Pair:
    source = trained(ours)
    theirs.eval().load_state_dict(convert(source))
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(theirs(images).logits, ours(images), rtol=1e-3, atol=1e-3, msg=name)
    return Pair(f"timm/{name}", source, {key: value.clone() for key, value in theirs.state_dict().items()})


def _renaming(*substitutions: tuple[str, Any]) -> Callable[[StateDict], StateDict]:
    return lambda source: renamed(source, *substitutions)


def _resnet(name: str, block: str, depths: list[int]) -> Pair:
    widths, expansion = [4, 8, 16, 32], 4 if block == "bottleneck" else 1
    config = hf.ResNetConfig(
        hidden_sizes=[width * expansion for width in widths], depths=depths, layer_type=block, num_labels=10
    )
    convert = _renaming(
        (r"^layer(\d)", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers"),
        (r"\.(conv|bn)(\d)", lambda match: f".layer.{int(match[2]) - 1}.{match[1]}"),
        (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
        (r"downsample\.0", "shortcut.conv"),
        (r"downsample\.1", "shortcut.bn"),
        (r"\.conv\.", ".convolution."),
        (r"\.bn\.", ".normalization."),
        ("^fc", "classifier.1"),
    )
    ours = timm.create_model(name, layers=depths, channels=widths, num_classes=10)
    return _port(name, ours, hf.ResNetForImageClassification(config), convert)


def _convnext_names(root: str) -> list[tuple[str, str]]:
    return [
        (r"^stem\.0", f"{root}.embeddings.patch_embeddings"),
        (r"^stem\.1", f"{root}.embeddings.layernorm"),
        ("^stages", f"{root}.encoder.stages"),
        (r"head\.norm", f"{root}.layernorm"),
        (r"head\.fc", "classifier"),
        ("downsample", "downsampling_layer"),
        ("blocks", "layers"),
        ("conv_dw", "dwconv"),
        (r"mlp\.fc", "pwconv"),
        (r"mlp\.grn", "grn"),
        (r"\.norm", ".layernorm"),
        ("gamma", "layer_scale_parameter"),
    ]


def _convnext() -> Pair:
    widths, depths = [8, 16, 24, 32], [2, 2, 3, 2]
    config = hf.ConvNextConfig(hidden_sizes=widths, depths=depths, num_labels=10)
    ours = timm.create_model("convnext_tiny", dims=widths, depths=depths, num_classes=10)
    return _port("convnext", ours, hf.ConvNextForImageClassification(config), _renaming(*_convnext_names("convnext")))


def _convnext_v2() -> Pair:
    widths, depths = [8, 16, 32, 64], [1, 1, 3, 1]
    config = hf.ConvNextV2Config(hidden_sizes=widths, depths=depths, num_labels=10)

    def convert(source: StateDict) -> StateDict:
        shaped = {key: value.reshape(1, 1, 1, -1) if ".grn." in key else value for key, value in source.items()}
        return renamed(shaped, *_convnext_names("convnextv2"))

    ours = timm.create_model("convnextv2_tiny", dims=widths, depths=depths, num_classes=10)
    return _port("convnextv2", ours, hf.ConvNextV2ForImageClassification(config), convert)


def _transformer_block(source: StateDict, *more: tuple[str, Any]) -> StateDict:
    return renamed(
        split(source, "qkv", ["q_proj", "k_proj", "v_proj"]),
        (r"attn\.proj", "attn.o_proj"),
        (r"\.attn\.", ".attention."),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
        *more,
    )


def _deit() -> Pair:
    config = hf.DeiTConfig(**_VIT, intermediate_size=128, layer_norm_eps=1e-6, num_labels=10)
    names = [
        ("^blocks", "deit.layers"),
        ("^cls_token", "deit.embeddings.cls_token"),
        ("^dist_token", "deit.embeddings.distillation_token"),
        ("^pos_embed", "deit.embeddings.position_embeddings"),
        (r"^patch_embed\.proj", "deit.embeddings.patch_embeddings.projection"),
        ("^norm", "deit.layernorm"),
        ("^head_dist", "distillation_classifier"),
        ("^head", "cls_classifier"),
    ]
    ours = timm.create_model("deit_tiny_distilled_patch16_224", **_TIMM_VIT)
    theirs = hf.DeiTForImageClassificationWithTeacher(config)
    return _port("deit", ours, theirs, lambda source: _transformer_block(source, *names))


def _swin() -> Pair:
    sizes = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [1, 2, 4], "window_size": 2, "patch_size": 2}
    names = [
        (r"layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample"),
        ("^layers", "swin.encoder.layers"),
        ("relative_position_bias_table", "relative_position_bias.relative_position_bias_table"),
        (r"^patch_embed\.proj", "swin.embeddings.patch_embeddings.projection"),
        (r"^patch_embed\.norm", "swin.embeddings.norm"),
        ("^norm", "swin.layernorm"),
        (r"head\.fc", "classifier"),
    ]
    ours = timm.create_model("swin_tiny_patch4_window7_224", **sizes, img_size=32, num_classes=10)
    theirs = hf.SwinForImageClassification(hf.SwinConfig(**sizes, image_size=32, num_labels=10))
    return _port("swin", ours, theirs, lambda source: _transformer_block(source, *names))


def _regnet() -> Pair:
    config = hf.RegNetConfig(
        hidden_sizes=[24, 56, 152, 368], depths=[1, 1, 4, 7], groups_width=8, layer_type="y", num_labels=10
    )
    convert = _renaming(
        (r"^s(\d)\.b(\d)", lambda match: f"regnet.encoder.stages.{int(match[1]) - 1}.layers.{int(match[2]) - 1}"),
        (r"conv(\d)", lambda match: f"layer.{'013'[int(match[1]) - 1]}"),
        (r"se\.fc(\d)", lambda match: f"layer.2.attention.{2 * int(match[1]) - 2}"),
        ("^stem", "regnet.embedder.embedder"),
        ("downsample", "shortcut"),
        (r"\.conv\.", ".convolution."),
        (r"\.bn\.", ".normalization."),
        (r"head\.fc", "classifier.1"),
    )
    ours = timm.create_model("regnety_002", num_classes=10)
    return _port("regnet", ours, hf.RegNetForImageClassification(config), convert)


def _poolformer() -> Pair:
    widths, depths = [8, 16, 24, 32], [2, 2, 3, 2]
    config = hf.PoolFormerConfig(hidden_sizes=widths, depths=depths, num_labels=10)
    convert = _renaming(
        (r"^stem\.conv", "stages.0.downsample.conv"),
        (r"stages\.(\d)\.downsample\.conv", r"poolformer.encoder.patch_embeddings.\1.projection"),
        (r"stages\.(\d)\.blocks", r"poolformer.encoder.block.\1"),
        ("norm1", "before_norm"),
        ("norm2", "after_norm"),
        (r"mlp\.fc", "output.conv"),
        (r"layer_scale(\d)\.scale", r"layer_scale_\1"),
        (r"head\.norm", "norm"),
        (r"head\.fc", "classifier"),
    )
    ours = timm.models.MetaFormer(
        dims=widths,
        depths=depths,
        num_classes=10,
        downsample_norm=None,
        mlp_act=nn.GELU,
        mlp_bias=True,
        norm_layers=timm.layers.GroupNorm1,
        layer_scale_init_values=1e-5,
        res_scale_init_values=None,
        use_mlp_head=False,
    )
    return _port("poolformer", ours, hf.PoolFormerForImageClassification(config), convert)


def _mobilenet() -> Pair:
    config = hf.MobileNetV2Config(depth_multiplier=0.5, tf_padding=False, layer_norm_eps=1e-5, num_labels=10)
    before = [0, 0, 2, 5, 9, 12, 15]
    parts = {"conv_pw": "expand_1x1", "conv_dw": "conv_3x3", "conv_pwl": "reduce_1x1"}
    convert = _renaming(
        (r"^blocks\.0\.0\.conv_dw", "conv_stem.conv_3x3.convolution"),
        (r"^blocks\.0\.0\.bn1", "conv_stem.conv_3x3.normalization"),
        (r"^blocks\.0\.0\.conv_pw", "conv_stem.reduce_1x1.convolution"),
        (r"^blocks\.0\.0\.bn2", "conv_stem.reduce_1x1.normalization"),
        (r"^conv_stem\.weight", "conv_stem.first_conv.convolution.weight"),
        ("^bn1", "conv_stem.first_conv.normalization"),
        ("^conv_head", "conv_1x1.convolution"),
        ("^bn2", "conv_1x1.normalization"),
        (r"^blocks\.(\d)\.(\d)", lambda match: f"layer.{before[int(match[1])] + int(match[2])}"),
        (r"conv_(pwl?|dw)", lambda match: f"{parts[match[0]]}.convolution"),
        (r"bn(\d)", lambda match: f"{[*parts.values()][int(match[1]) - 1]}.normalization"),
        ("^(?!classifier)", "mobilenet_v2."),
    )
    ours = timm.create_model("mobilenetv2_050", num_classes=10)
    return _port("mobilenetv2", ours, hf.MobileNetV2ForImageClassification(config), convert)
