"""Files that the quantizing libraries write, against what they decode. Each is skipped where it is absent."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return torch.nn.ModuleDict({"fc": torch.nn.Linear(256, 160, bias=False)})


@pytest.fixture
def check(tmp_path):
    def assert_decodes(tensors, expected, config=None, metadata=None, tolerance=1e-6):
        if tensors:
            save_file(
                {key: each.detach().contiguous() for key, each in tensors.items()},
                tmp_path / "model.safetensors",
                metadata,
            )
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        checkpoint = cw.Checkpoint(tmp_path)
        assert checkpoint.problems == []
        assert [weight.plain_key for weight in checkpoint.quantized.values()] == ["fc.weight"]
        assert checkpoint.frame["params"].sum() == expected.numel()
        (values,) = cw.Converter(checkpoint, rules="^ | dequantize").state_dict().values()
        torch.testing.assert_close(values, expected.detach().float(), rtol=tolerance, atol=tolerance / 10)

    return assert_decodes


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 128}),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 3, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 64]}),
        ("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
        ("mxfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}),
        ("mxfp8-quantized", {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}),
    ],
)
def test_compressed_tensors(layer, check, form, settings):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    scheme = library.QuantizationScheme(targets=["Linear"], weights=library.QuantizationArgs(**settings))
    library.initialize_module_for_quantization(layer.fc, scheme)
    state = {key: value.detach() for key, value in layer.fc.state_dict().items()}
    state["weight_scale"] = 2.0 ** torch.randint(-8, -5, state["weight_scale"].shape)
    if "weight_global_scale" in state:
        state |= {"weight_global_scale": torch.tensor([64.0]), "weight_scale": state["weight_scale"] * 64}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-3, 3, state["weight_scale"].shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(form)
    if form.startswith("mx"):
        scheme.weights.scale_dtype = torch.uint8
    packed = compressor.compress(state, scheme)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, format=form).model_dump(mode="json")
    expected = compressor.decompress(packed, scheme)["weight"]
    check({f"fc.{key}": value for key, value in packed.items()}, expected, {"quantization_config": config})


@pytest.mark.parametrize("kind", ["float8 by row", "float8 by tensor", "int8", "int8 by group", "int4 in int8"])
def test_torchao(layer, check, kind):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    weight = layer.fc.weight.detach()
    quantized = {
        "float8 by row": lambda: ao.Float8Tensor.from_hp(weight, granularity=ao.PerRow()),
        "float8 by tensor": lambda: ao.Float8Tensor.from_hp(weight, granularity=ao.PerTensor()),
        "int8": lambda: ao.Int8Tensor.from_hp(weight, granularity=ao.PerRow()),
        "int8 by group": lambda: ao.Int8Tensor.from_hp(weight, granularity=ao.PerGroup(32)),
        "int4 in int8": lambda: ao.IntxUnpackedToInt8Tensor.from_hp(
            weight, (1, 32), torch.int4, mapping_type=ao.MappingType.ASYMMETRIC
        ),
    }[kind]()
    tensors, metadata = flatten_tensor_state_dict({"fc.weight": quantized})
    check(tensors, quantized.dequantize(), {"quantization_config": {"quant_method": "torchao"}}, metadata)


@pytest.mark.parametrize("kind", ["qint8", "qfloat8", "qint4"])
def test_quanto(layer, check, kind):
    quanto = pytest.importorskip("optimum.quanto")
    quanto.quantize(layer, weights=kind)
    quanto.freeze(layer)
    if kind != "qint4":
        return check(layer.state_dict(), layer.fc.weight.dequantize())
    # Its groups are stored without the weight's shape, which only the model's code knows.
    with pytest.raises(cw.CheckpointError, match="unknown packing"):
        cw.Converter(layer.state_dict(), rules="^ | dequantize").state_dict()
    return None


@pytest.mark.parametrize(
    ("mode", "bits", "group"),
    [*(("affine", bits, 64) for bits in (2, 3, 4, 5, 6, 8)), ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)],
)
def test_mlx(layer, check, tmp_path, mode, bits, group):
    mx = pytest.importorskip("mlx.core")
    settings = {"group_size": group, "bits": bits, "mode": mode}
    parts = mx.quantize(mx.array(layer.fc.weight.detach().numpy()), **settings)
    mx.save_safetensors(
        str(tmp_path / "model"), dict(zip(("fc.weight", "fc.scales", "fc.biases"), parts, strict=False))
    )
    expected = torch.tensor(np.array(mx.dequantize(*parts, **settings, dtype=mx.float32)))
    check(None, expected, {"quantization": {"group_size": 128, "bits": 2, "fc": settings}})


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("module", "form"), [("qlinear_torch", "auto_round"), ("qlinear_torch_zp", "auto_round:auto_gptq")]
)
def test_auto_round(layer, check, module, form, bits):
    packed = pytest.importorskip(f"auto_round_extension.torch.{module}").QuantLinear(bits, 32, 256, 160, False)
    zeros = torch.randint(1, 2**bits - 1, (160, 8)).float()
    scales = 2.0 ** torch.randint(-6, -3, (160, 8))
    codes = torch.randint(2**bits, (160, 8, 32))
    layer.fc.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
    packed.device = "cpu"
    packed.pack(layer.fc, scales, zeros, device="cpu")
    config = {"quant_method": "auto-round", "packing_format": form, "bits": bits, "group_size": 32, "sym": False}
    tensors = {f"fc.{key}": value for key, value in packed.state_dict().items()}
    check(tensors, packed(torch.eye(256)).T, {"quantization_config": config})


@pytest.mark.parametrize("form", ["int8_tensorwise", "mxfp8", "nvfp4"])
def test_comfy(layer, check, form):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    weight, stated, tensors = layer.fc.weight.detach(), {"format": form}, {}
    if form == "nvfp4":
        tensors["fc.weight_scale_2"] = whole = torch.tensor(1e-4)
        codes, scales = eager.quantize_nvfp4(weight, whole)
        expected = eager.dequantize_nvfp4(codes, whole, scales, torch.float32)
    elif form == "mxfp8":
        codes, scales = eager.quantize_mxfp8(weight)
        expected = eager.dequantize_mxfp8(codes, scales, torch.float32)
    else:
        stated |= {"convrot": True, "convrot_groupsize": 64}
        codes, scales = eager.quantize_int8_convrot_weight(weight, 64)
        expected = eager.dequantize_int8_convrot_weight(codes, scales, 64)
    tensors |= {"fc.weight": codes, "fc.weight_scale": scales}
    check(tensors, expected, metadata={"_quantization_metadata": json.dumps({"layers": {"fc": stated}})})
    check(tensors | {"fc.comfy_quant": torch.tensor(list(json.dumps(stated).encode()), dtype=torch.uint8)}, expected)
