import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import ckpt_widgets as cw
from tests.formats.readers.checks import assert_holds, random

Type = gguf.GGMLQuantizationType


def write(path, tensors, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for key, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_types_and_metadata(tmp_path, order):
    def prepare(writer):
        writer.add_custom_alignment(128)
        writer.add_token_list(["a", "é"])
        writer.add_token_scores([0.5, -1.0])
        writer.add_bool("flag", True)

    tensors = {name: random(2, 3, 5, dtype=name) for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    path = write(tmp_path / "m.gguf", {key: value.copy() for key, value in tensors.items()}, prepare, endianess=order)
    meta = assert_holds(path, tensors).meta
    assert meta["tokenizer.ggml.tokens"] == ["a", "é"]
    assert (meta["tokenizer.ggml.scores"], meta["flag"], meta["general.architecture"]) == ([0.5, -1.0], True, "llama")


def test_bfloat16_keeps_its_dtype(tmp_path):
    values = random(4, 8, dtype=ml_dtypes.bfloat16)
    assert_holds(write(tmp_path / "m.gguf", {"w": (values.view(np.uint8), Type.BF16)}), {"w": values})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_quantized_type_keeps_its_name_and_size_and_dequantizes(tmp_path):
    kinds = [kind for kind in gguf.quants._type_traits if kind != Type.BF16]
    generator = np.random.default_rng(0)
    stored = {k.name: (generator.integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[k][1]), np.uint8), k) for k in kinds}
    path = write(tmp_path / "m.gguf", stored)
    theirs = gguf.GGUFReader(path).tensors
    frame = assert_holds(path, {each.name: gguf.dequantize(each.data, each.tensor_type) for each in theirs}).frame
    assert len(kinds) > 20
    assert list(frame["dtype"]) == list(stored)
    assert list(frame["nbytes"]) == [each.n_bytes for each in theirs]
    assert list(frame["params"]) == [each.n_elements for each in theirs]


def test_a_tensor_larger_than_one_decoding_step(tmp_path):
    packed = gguf.quantize(random(700, 1024), Type.Q4_0)
    assert_holds(write(tmp_path / "m.gguf", {"w": (packed, Type.Q4_0)}), {"w": gguf.dequantize(packed, Type.Q4_0)})


def test_a_type_that_the_package_lacks_is_listed_and_refused_on_access(tmp_path):
    path = write(tmp_path / "m.gguf", {"new": random(64), "old": random(4)})
    entry = b"new" + struct.pack("<IQ", 1, 64)
    path.write_bytes(path.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", 137)))
    checkpoint = cw.Checkpoint(path)
    assert np.array_equal(checkpoint["old"], random(4))
    assert "type-137" in checkpoint.problems[0]
    with pytest.raises(cw.CheckpointError, match="newer gguf"):
        checkpoint["new"]


def test_split_files_open_as_a_folder(tmp_path):
    tensors = {f"blk.{layer}.weight": random(4, layer + 1) for layer in range(3)}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    assert len(assert_holds(tmp_path, tensors).files) == 2


def test_cut_short(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": random(64, 64)})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(cw.CheckpointError, match="cut short"):
        cw.Checkpoint(path)
