"""Original layouts against diffusers'. The source is laid out here, and a single-file converter gives the truth."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file_utils as converters

from benchmarks.pairs.pair import Pair, StateDict, fused, randomized, renamed

_RESNET = [
    (r"(resnets\.\d+)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d+)\.conv1", r"\1.in_layers.2"),
    (r"(resnets\.\d+)\.norm2", r"\1.out_layers.0"),
    (r"(resnets\.\d+)\.conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
]
_CROSS, _PLAIN = "CrossAttn{}Block2D", "{}Block2D"


def diffusers_pairs() -> Iterator[Pair]:
    yield _unet("unet-sd", [_CROSS, _CROSS, _CROSS, _PLAIN], (8, 16, 32, 32), layers_per_block=2)
    yield _unet("unet-small", [_CROSS, _PLAIN], (8, 24), layers_per_block=1)
    yield _unet(
        "unet-xl",
        [_PLAIN, _CROSS, _CROSS],
        (8, 16, 32),
        layers_per_block=2,
        transformer_layers_per_block=(1, 2, 3),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=44,
    )
    yield _vae("vae-wide", (8, 16, 32, 32), 2)
    yield _vae("vae-flat", (8, 8), 1)
    yield from (_sd3(), _flux(), _wan(), _ltx(), _lumina(), _sana())


def _shapes(model: type, **config: Any) -> tuple[Any, StateDict]:
    built = model(**config)
    return built.config, built.state_dict()


def _pair(name: str, layout: StateDict, target: StateDict, convert: Callable[[StateDict], StateDict]) -> Pair:
    source = dict(sorted(randomized(layout).items()))
    converted = convert(dict(source))
    assert {key: value.shape for key, value in converted.items()} == {key: value.shape for key, value in target.items()}
    return Pair(f"diffusers/{name}", source, {key: converted[key].contiguous() for key in target})


def _unet(name: str, blocks: list[str], widths: tuple[int, ...], **options: Any) -> Pair:
    config, target = _shapes(
        diffusers.UNet2DConditionModel,
        down_block_types=[block.format("Down") for block in blocks],
        up_block_types=[block.format("Up") for block in reversed(blocks)],
        block_out_channels=widths,
        norm_num_groups=4,
        cross_attention_dim=20,
        attention_head_dim=2,
        **options,
    )
    step = config.layers_per_block + 1

    def place(match: re.Match[str]) -> str:
        side, stage, part, layer = match[1], int(match[2]), match[3], int(match[4])
        if part == "downsamplers":
            return f"input_blocks.{step * stage + step}.0.op"
        if part == "upsamplers":
            return f"output_blocks.{step * stage + step - 1}.{1 + (blocks[-1 - stage] == _CROSS)}.conv"
        first = (
            f"input_blocks.{step * stage + layer + 1}" if side == "down" else f"output_blocks.{step * stage + layer}"
        )
        return f"{first}.{int(part == 'attentions')}"

    layout = renamed(
        target,
        *_RESNET,
        (r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)(\.conv(?=\.))?", place),
        (r"mid_block\.resnets\.(\d)", lambda match: f"middle_block.{2 * int(match[1])}"),
        (r"mid_block\.attentions\.0", "middle_block.1"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
        ("time_embedding", "time_embed"),
        ("add_embedding", "label_emb.0"),
        ("linear_1", "0"),
        ("linear_2", "2"),
        ("^", "model.diffusion_model."),
    )
    return _pair(name, layout, target, lambda source: converters.convert_ldm_unet_checkpoint(source, config))


def _vae(name: str, widths: tuple[int, ...], layers: int) -> Pair:
    config, target = _shapes(
        diffusers.AutoencoderKL,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        block_out_channels=widths,
        layers_per_block=layers,
        norm_num_groups=4,
    )
    layout = renamed(
        {key: value[..., None, None] if value.ndim == 2 else value for key, value in target.items()},
        (r"up_blocks\.(\d)", lambda match: f"up.{len(widths) - 1 - int(match[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"samplers\.0", "sample"),
        (r"to_out\.0", "proj_out"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        (r"(?<=\.)(to_|group_|conv_(?=norm))", ""),
        ("^", "first_stage_model."),
    )
    return _pair(name, layout, target, lambda source: converters.convert_ldm_vae_checkpoint(source, config))


def _sd3() -> Pair:
    _, target = _shapes(
        diffusers.SD3Transformer2DModel,
        sample_size=8,
        num_layers=3,
        attention_head_dim=8,
        num_attention_heads=4,
        joint_attention_dim=20,
        caption_projection_dim=32,
        pooled_projection_dim=12,
        pos_embed_max_size=6,
        qk_norm="rms_norm",
    )
    layout = fused(target, ["attn.to_q", "attn.to_k", "attn.to_v"], "x_block.attn.qkv")
    layout = renamed(
        fused(layout, ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"], "context_block.attn.qkv"),
        ("transformer_blocks", "joint_blocks"),
        (r"attn\.to_out\.0", "x_block.attn.proj"),
        (r"attn\.to_add_out", "context_block.attn.proj"),
        (r"attn\.norm_added_", "context_block.attn.ln_"),
        (r"attn\.norm_", "x_block.attn.ln_"),
        (r"norm1\.linear", "x_block.adaLN_modulation.1"),
        (r"norm1_context\.linear", "context_block.adaLN_modulation.1"),
        (r"ff\.net", "x_block.mlp"),
        (r"ff_context\.net", "context_block.mlp"),
        (r"mlp\.0\.proj", "mlp.fc1"),
        (r"mlp\.2", "mlp.fc2"),
        (r"pos_embed\.pos_embed", "pos_embed"),
        (r"pos_embed\.proj", "x_embedder.proj"),
        (r"time_text_embed\.timestep_embedder", "t_embedder.mlp"),
        (r"time_text_embed\.text_embedder", "y_embedder.mlp"),
        ("linear_1", "0"),
        ("linear_2", "2"),
        ("^proj_out", "final_layer.linear"),
        (r"norm_out\.linear", "final_layer.adaLN_modulation.1"),
    )
    return _pair("sd3", layout, target, converters.convert_sd3_transformer_checkpoint_to_diffusers)


def _flux() -> Pair:
    _, target = _shapes(
        diffusers.FluxTransformer2DModel,
        in_channels=12,
        num_layers=2,
        num_single_layers=3,
        attention_head_dim=8,
        num_attention_heads=4,
        joint_attention_dim=20,
        pooled_projection_dim=14,
        guidance_embeds=True,
        axes_dims_rope=(2, 2, 4),
    )
    layout = fused(target, ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"], "linear1")
    layout = fused(layout, ["attn.to_q", "attn.to_k", "attn.to_v"], "img_attn.qkv")
    layout = renamed(
        fused(layout, ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"], "txt_attn.qkv"),
        ("single_transformer_blocks", "single_blocks"),
        ("transformer_blocks", "double_blocks"),
        (r"(single_blocks\.\d+)\.attn", r"\1"),
        (r"(?<=\d\.)proj_out", "linear2"),
        (r"\.norm\.linear", ".modulation.lin"),
        (r"attn\.norm_added_", "txt_attn.norm_"),
        (r"\.attn\.norm_", ".img_attn.norm_"),
        (r"norm_q\.weight", "norm.query_norm.scale"),
        (r"norm_k\.weight", "norm.key_norm.scale"),
        (r"attn\.to_out\.0", "img_attn.proj"),
        (r"attn\.to_add_out", "txt_attn.proj"),
        (r"norm1\.linear", "img_mod.lin"),
        (r"norm1_context\.linear", "txt_mod.lin"),
        (r"ff\.net", "img_mlp"),
        (r"ff_context\.net", "txt_mlp"),
        (r"mlp\.0\.proj", "mlp.0"),
        (r"time_text_embed\.timestep_embedder", "time_in"),
        (r"time_text_embed\.text_embedder", "vector_in"),
        (r"time_text_embed\.guidance_embedder", "guidance_in"),
        ("linear_1", "in_layer"),
        ("linear_2", "out_layer"),
        ("context_embedder", "txt_in"),
        ("x_embedder", "img_in"),
        ("^proj_out", "final_layer.linear"),
        (r"norm_out\.linear", "final_layer.adaLN_modulation.1"),
    )

    def convert(source: StateDict) -> StateDict:
        # The converter cuts linear1 at the real width, 96 times ours.
        wide = {key: value.repeat_interleave(96, 0) if ".linear1." in key else value for key, value in source.items()}
        converted = converters.convert_flux_transformer_checkpoint_to_diffusers(wide)
        return {key: value[:: len(value) // len(target[key])] for key, value in converted.items()}

    return _pair("flux", layout, target, convert)


def _wan() -> Pair:
    _, target = _shapes(
        diffusers.WanTransformer3DModel,
        num_attention_heads=4,
        attention_head_dim=12,
        text_dim=20,
        freq_dim=28,
        ffn_dim=80,
        num_layers=3,
    )
    layout = renamed(
        target,
        (r"condition_embedder\.(time|text)_embedder", r"\1_embedding"),
        (r"condition_embedder\.time_proj", "time_projection.1"),
        ("linear_1", "0"),
        ("linear_2", "2"),
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        (r"to_out\.0", "o"),
        ("to_", ""),
        ("^scale_shift_table", "head.modulation"),
        ("scale_shift_table", "modulation"),
        ("proj_out", "head.head"),
        (r"net\.(\d)(\.proj)?", r"\1"),
        ("norm2", "norm3"),
    )
    return _pair("wan", layout, target, converters.convert_wan_transformer_to_diffusers)


def _ltx() -> Pair:
    _, target = _shapes(
        diffusers.LTXVideoTransformer3DModel,
        in_channels=12,
        out_channels=12,
        num_attention_heads=4,
        attention_head_dim=8,
        cross_attention_dim=32,
        num_layers=3,
        caption_channels=20,
    )
    layout = renamed(
        target,
        ("proj_in", "patchify_proj"),
        (r"^time_embed", "adaln_single"),
        ("norm_([qk])", r"\1_norm"),
        ("^", "model.diffusion_model."),
    )
    return _pair("ltx", layout, target, converters.convert_ltx_transformer_checkpoint_to_diffusers)


def _lumina() -> Pair:
    _, target = _shapes(
        diffusers.Lumina2Transformer2DModel,
        hidden_size=24,
        num_layers=3,
        num_attention_heads=3,
        num_kv_heads=1,
        multiple_of=16,
        axes_dim_rope=(2, 2, 4),
        cap_feat_dim=20,
    )
    layout = renamed(
        fused(target, ["to_q", "to_k", "to_v"], "qkv"),
        (r"time_caption_embed\.caption_embedder", "cap_embedder"),
        (r"time_caption_embed\.timestep_embedder\.linear_1", "t_embedder.mlp.0"),
        (r"time_caption_embed\.timestep_embedder\.linear_2", "t_embedder.mlp.2"),
        (r"norm_out\.linear_1", "final_layer.adaLN_modulation.1"),
        (r"norm_out\.linear_2", "final_layer.linear"),
        (r"norm1\.linear", "adaLN_modulation.1"),
        (r"\.norm([12])(\.norm)?", r".attention_norm\1"),
        (r"\.attn\.", ".attention."),
        (r"to_out\.0", "out"),
        ("norm_([qk])", r"\1_norm"),
        ("linear_", "w"),
    )

    def convert(source: StateDict) -> StateDict:
        # The converter cuts qkv at the real width, 96 times ours.
        wide = {key: value.repeat_interleave(96, 0) if ".qkv." in key else value for key, value in source.items()}
        converted = converters.convert_lumina2_to_diffusers(wide)
        return {key: value[:: len(value) // len(target[key])] for key, value in converted.items()}

    return _pair("lumina2", layout, target, convert)


def _sana() -> Pair:
    _, target = _shapes(
        diffusers.SanaTransformer2DModel,
        in_channels=12,
        out_channels=12,
        num_attention_heads=4,
        attention_head_dim=8,
        num_layers=3,
        num_cross_attention_heads=4,
        cross_attention_head_dim=8,
        cross_attention_dim=32,
        caption_channels=20,
    )
    layout = fused(target, ["attn1.to_q", "attn1.to_k", "attn1.to_v"], "attn.qkv")
    layout = renamed(
        fused(layout, ["attn2.to_k", "attn2.to_v"], "cross_attn.kv_linear"),
        ("transformer_blocks", "blocks"),
        (r"attn1\.to_out\.0", "attn.proj"),
        (r"attn2\.to_out\.0", "cross_attn.proj"),
        (r"attn2\.to_q", "cross_attn.q_linear"),
        (r"ff\.conv_(\w+)", r"mlp.\1_conv.conv"),
        ("patch_embed", "x_embedder"),
        (r"time_embed\.emb\.timestep_embedder\.linear_1", "t_embedder.mlp.0"),
        (r"time_embed\.emb\.timestep_embedder\.linear_2", "t_embedder.mlp.2"),
        (r"time_embed\.linear", "t_block.1"),
        (r"caption_projection\.linear_", "y_embedder.y_proj.fc"),
        ("caption_norm", "attention_y_norm"),
        ("^proj_out", "final_layer.linear"),
        ("^scale_shift_table", "final_layer.scale_shift_table"),
    )
    layout |= {"pos_embed": torch.empty(1, 16, 32), "y_embedder.y_embedding": torch.empty(30, 20)}
    return _pair("sana", layout, target, converters.convert_sana_transformer_to_diffusers)
