"""What holds for each op in the table, so that a new one cannot be left out."""

import pickle

import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.core.computed import blocks
from ckpt_widgets.core.values import iter_blocks, read_array
from ckpt_widgets.rules.ops import OPS

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")

ALONE = [
    *("transpose", "permute 1 0", "reshape -1 5", "squeeze", "unsqueeze 1", "slice 1 1:4", "pad 1 8", "flip 0 -1"),
    *("rope_to_halves 2", "rope_to_pairs 2", "cast float64", "scale -2", "add 1", "reorder 0 1 0 groups=2"),
    *("prepend 0 2", "zeros 8", "lengths 0", "grow 0 15", "channels 1 1", "resize_grid 1 3x3 tokens=1"),
    *("quantize int4", "drop", "call negate", "identity 4 4 3 3"),
]
EXAMPLES = {op.split()[0]: f"a.weight | {op}" for op in ALONE} | {
    "split": "a -> {x,y} | split 0 8 4 groups=2",
    "deinterleave": "a -> {x,y} | deinterleave 0",
    "unstack": "a -> a.{n} | unstack n",
    "concat": "{a,b} -> x | concat 1",
    "interleave": "{a,b} -> x | interleave 1",
    "stack": "v.{n} -> v | stack n",
    "copy": "a -> x | copy",
    "dequantize": "q | dequantize",
    "sum": "{a,b} -> x | sum",
    "multiply": "{a.weight,v.0} -> x | multiply 0",
    "fold_norm": "{a.weight,v.0,v.1} -> x | fold_norm 0 1e-5",
    "fold_norm_bias": "v.{0,1,2,3} -> x | fold_norm_bias 1e-5",
    "weight_norm": "{a.weight,v.0} -> x | weight_norm 0",
}
WITHOUT_INVERSE = {
    *("slice", "add", "zeros", "lengths", "channels", "resize_grid", "quantize", "drop", "call", "dequantize"),
    *("sum", "multiply", "fold_norm", "fold_norm_bias", "weight_norm", "identity"),
}


def model(dtype, *, is_strided=False):
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(12, 5).to(dtype) for name in "ab"}
    tensors |= {f"v.{number}": (torch.rand(12) + 0.5).to(dtype) for number in range(4)}
    tensors |= {"q.weight": torch.randint(-9, 9, (12, 5), dtype=torch.int8), "q.weight_scale": torch.rand(12, 1)}
    return {key: value.t().contiguous().t() if is_strided else value for key, value in tensors.items()}


def converter(source, word):
    return cw.Converter(source, rules=EXAMPLES[word], functions={"negate": torch.neg})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("word", OPS)
def test_values_have_the_planned_shape_however_they_are_stored_and_cut(word, dtype, monkeypatch):
    whole = converter(model(dtype), word)
    records = whole.checkpoint().records
    expected = {key: read_array(record) for key, record in records.items()}
    planned = whole.plan.query("status == 'ok'").set_index("key")
    assert {key: values.shape for key, values in expected.items()} == planned["shape"].to_dict()
    assert {key: values.dtype.name for key, values in expected.items()} == planned["dtype"].to_dict()

    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 8)
    for key, record in pickle.loads(
        pickle.dumps(converter(model(dtype, is_strided=True), word).checkpoint().records)
    ).items():
        assert b"".join(block.tobytes() for block in iter_blocks(record, 12)) == expected[key].tobytes(), key


@pytest.mark.parametrize("word", OPS)
def test_there_and_back_is_exact_or_refused(word):
    source = model(torch.float32)
    there = converter(source, word)
    if word in WITHOUT_INVERSE:
        with pytest.raises(cw.CheckpointError):
            there.inverse()
        return
    back = cw.Converter(there.state_dict(), rules=there.inverse()).state_dict()
    assert back.keys() == source.keys()
    assert all(torch.equal(back[key], source[key]) for key in source)
