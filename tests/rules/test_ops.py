"""Each op against torch, and what holds for all of them."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt_widgets as cw
from ckpt_widgets.core.dtypes import from_torch, to_torch
from ckpt_widgets.core.values import iter_blocks, read_array

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.float8_e4m3fn]


def numbers(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * 4).to(dtype)


def assert_bits(got, expected):
    assert got.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (got[key].shape, got[key].dtype) == (tensor.shape, tensor.dtype), key
        assert from_torch(got[key]).tobytes() == from_torch(tensor).tobytes(), key


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("transpose", lambda w: w.mT),
        ("transpose 0 -1", lambda w: w.transpose(0, 2)),
        ("permute 2 0 1", lambda w: w.permute(2, 0, 1)),
        ("reshape -1 4", lambda w: w.reshape(-1, 4)),
        ("reshape [6, 8]", lambda w: w.reshape(6, 8)),
        ("squeeze", lambda w: w.squeeze()),
        ("squeeze -2", lambda w: w[:, 0]),
        ("unsqueeze -1", lambda w: w[..., None]),
        ("slice 0 2:-3", lambda w: w[2:-3]),
        ("slice 2 :3", lambda w: w[..., :3]),
        ("pad 2 7", lambda w: torch.nn.functional.pad(w, (0, 3))),
        ("cast bf16", lambda w: w.bfloat16()),
        ("cast float8_e4m3fn", lambda w: w.to(torch.float8_e4m3fn)),
        ("cast int32", lambda w: w.int()),
        ("scale 0.3", lambda w: (w.float() * 0.3).to(w.dtype)),
        ("add -1", lambda w: w - 1),
        ("rope_to_halves 2", lambda w: w.reshape(2, 3, 2, 1, 4).transpose(1, 2).reshape(w.shape)),
        ("rope_to_pairs 2", lambda w: w.reshape(2, 2, 3, 1, 4).transpose(1, 2).reshape(w.shape)),
        ("slice 2 1:3 | cast float64 | slice 0 5:", lambda w: w[5:, :, 1:3].double()),
    ],
)
def test_an_op_does_what_torch_does(op, expected, dtype, is_strided):
    weight = numbers(5, 1, 12, dtype=dtype)[1:].transpose(0, 2) if is_strided else numbers(12, 1, 4, dtype=dtype)
    assert_bits(cw.Converter({"w": weight}, rules=f"w | {op}").state_dict(), {"w": expected(weight)})


def test_transpose_on_a_module_covers_weight_bias_and_counter():
    source = {"fc.weight": numbers(2, 3), "fc.bias": numbers(2), "fc.steps": torch.tensor(3)}
    for op in ("transpose", "transpose 0 1"):
        got = cw.Converter(source, rules=f"fc | {op}").state_dict()
        assert_bits(got, source | {"fc.weight": source["fc.weight"].T})


def test_rows_grouped_by_head_give_the_right_q_k_and_v():
    q, k, v = numbers(3, 8, 8)
    fused = torch.stack([each.view(2, 4, 8) for each in (q, k, v)], 1).reshape(24, 8)
    parts = cw.Converter({"qkv": fused}, rules="qkv -> {q,k,v} | split 0 groups=2").state_dict()
    assert_bits(parts, {"q": q, "k": k, "v": v})
    assert_bits(cw.Converter(parts, rules="{q,k,v} -> qkv | concat 0 groups=2").state_dict(), {"qkv": fused})


def test_stack_is_in_numeric_order_whatever_the_order_of_the_keys():
    experts = numbers(12, 2)
    source = {f"experts.{e}.w": experts[int(e)] for e in sorted(map(str, range(12)))}
    assert_bits(cw.Converter(source, rules="experts.{e} -> experts | stack e").state_dict(), {"experts.w": experts})


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("qkv -> {q,k,v} | split 0", lambda part: part),
        ("qkv -> {a,b,c} | split 0\n{a,b,c} -> {q,k,v}\n^l | transpose", lambda part: part.T),
        ("qkv -> {q,k,v} | split -2 | reshape -1 2 2", lambda part: part.reshape(-1, 2, 2)),
        ("qkv -> {q,k,v} | transpose | split 1", lambda part: part.T),
    ],
)
def test_split_takes_its_sizes_from_the_target_through_later_rules(rules, expected):
    sizes = {0: (8, 2, 2), 1: (4, 4, 4), 2: (6, 2, 4)}
    source = {f"l.{i}.qkv": numbers(12, 4) + i for i in sizes}
    parts = {i: source[f"l.{i}.qkv"].split(sizes[i]) for i in sizes}
    target = {f"l.{i}.{name}": expected(part) for i in sizes for name, part in zip("qkv", parts[i], strict=True)}
    converter = cw.Converter(source, target, rules)
    assert_bits(converter.state_dict(), target)
    assert converter.warnings == []


def test_split_sizes_follow_a_later_edit_a_hook_and_a_dropped_part():
    source, target = {"ab": numbers(6)}, {"x": torch.zeros(4), "y": torch.zeros(2)}
    converter = cw.Converter(source, target, "ab -> {a,b} | split 0\n{a,b} -> {x,y}")
    assert_bits(converter.state_dict(), {"x": source["ab"][:4], "y": source["ab"][4:]})
    converter.rules = "ab -> {a,b} | split 0\n{a,b} -> {y,x}"
    assert_bits(converter.state_dict(), {"x": source["ab"][2:], "y": source["ab"][:2]})
    converter = cw.Converter(source, target, "ab -> {X,b} | split 0\nb | drop", source2target_rule=str.lower)
    assert_bits(converter.state_dict(missing="skip"), {"x": source["ab"][:4]})


@pytest.mark.parametrize(
    ("keys", "rules", "cause"),
    [
        ("a", "a -> {x,y,z} | split 0", "uneven"),
        ("a", "a -> {x,y} | split 0 1 2", "add up to 3"),
        ("a", "a -> {x,y} | split 0 1 3 groups=2", "2 groups"),
        ("a", "a -> {x,y,z} | deinterleave 0", "uneven"),
        ("a", "{a,b} -> x | concat 0", "lacks its part b"),
        ("a b", "b | transpose\n{a,b} -> x | concat 0", "cannot join"),
        ("a b", "b | cast half\n{a,b} -> x | interleave 0", "dtypes"),
        ("a b c", "c -> b\n{a,b} -> x | concat 0", "two keys"),
        ("e.0 e.1 e.3", "e.{e} -> x | stack e", "lacks e=2"),
        ("e.1 e.2", "e.{e} -> x | stack e", "lacks e=0"),
        ("e.0 e.1 e.01", "e.{e} -> x | stack e", "two keys"),
        ("e.0 e.99999999999999999999", "e.{e} -> x | stack e", "lacks e=1"),
        ("0.e.0 0.e.1 1.e.0", "e.{e} -> x | stack e", "siblings"),
        ("a", "a | permute 0 0", "each axis"),
        ("a", "a | reshape 5 -1", "cannot hold"),
        ("a", "a | squeeze 0", "size 1"),
        ("a", "a | transpose 0 2", "no axis 2"),
        ("a", "a | slice 0 0:5", "does not lie within"),
        ("a", "a | pad 0 3", "cannot shrink"),
        ("a", "a | pad 0 99999999999999999999", "No tensor"),
        ("a", "a | rope_to_halves 4", "even size"),
        ("a", "a | cast int8 | scale 0.5", "does not fit"),
    ],
)
def test_an_op_that_does_not_fit_is_an_error_in_the_plan(keys, rules, cause):
    converter = cw.Converter({key: numbers(4, 2) for key in keys.split()}, rules=rules)
    assert cause in converter.plan.query("status == 'error'")["hint"].iloc[0]
    with pytest.raises(cw.CheckpointError, match=cause):
        converter.state_dict(missing="skip", unexpected="drop")


@pytest.mark.parametrize(
    ("value", "op"),
    [
        (7e4, "cast float16"),
        (500.0, "cast float8_e4m3fn"),
        (float("inf"), "cast float8_e4m3fn"),
        (300.0, "cast uint8"),
        (float("nan"), "cast int32"),
        (2**40, "cast int32"),
        (-1, "cast uint8"),
        (2**20, "cast float16"),
        (3e38, "scale 2"),
        (2**62, "scale 2"),
    ],
)
def test_an_overflow_stops_the_conversion_and_names_the_key(tmp_path, value, op):
    converter = cw.Converter({"fc.w": torch.tensor([0, value])}, rules=f"w | {op}")
    with pytest.raises(cw.CheckpointError, match=r"fc\.w.*overflows"):
        converter.export(tmp_path / "out.safetensors", progress=False)
    assert list(tmp_path.iterdir()) == []


def test_a_cast_keeps_the_nan_and_infinity_that_were_there():
    weight = torch.tensor([float("nan"), float("-inf"), 65504.0])
    got = cw.Converter({"w": weight}).state_dict(dtype=torch.float16)["w"]
    torch.testing.assert_close(got, weight.half(), equal_nan=True, rtol=0, atol=0)


@st.composite
def reversible_ports(draw):
    """A small model, and rules of every reversible kind that fit it."""
    shape, dtype = draw(st.lists(st.sampled_from([0, 1, 2, 4, 4, 6, 12]), max_size=3)), draw(st.sampled_from(DTYPES))
    keys = [f"m.{i}.e.{e}.{name}" for i in range(2) for e in range(2) for name in "ab"]
    source = {key: numbers(len(keys), *shape, dtype=dtype)[row] for row, key in enumerate(keys)}
    axis = st.integers(-2, 2)
    op = st.one_of(
        st.sampled_from(["transpose", "squeeze", "reshape -1", "reshape 2 -1", "cast float64", "permute 2 0 1"]),
        st.sampled_from(["rope_to_halves 1", "rope_to_pairs 2", "scale -1", "permute 1 0"]),
        axis.map("unsqueeze {}".format),
        axis.map("pad {} 13".format),
    )
    groups = st.sampled_from(["", " groups=2"])
    line = st.one_of(
        st.sampled_from(["^m ->", "^ -> p", "m.{i} -> m.{2*i+1}", "{a,b} -> {b,a}", "m.{i}.e.{e} -> e.{2*i+e}"]),
        st.sampled_from(["m.1 -> n", "a -> c | copy", r"/\.(\d)\./ -> _\1.", "m.{i} -> m.{1-i}", "e ->", "m.0 -> a"]),
        st.builds("{} | {}".format, st.sampled_from(["a", "^", "m.0", "b -> d", "{i} | where i=1"]), op),
        st.builds("{{a,b}} -> ab | concat {}{} | {}".format, axis, groups, op),
        st.builds("{{a,b}} -> a | {} | interleave {}".format, op, axis),
        st.builds("a -> {{x,y}} | split {}{}".format, axis, groups),
        st.builds("b -> b.{{x,y}} | deinterleave {} | {}".format, axis, op),
        st.sampled_from(["e.{e} -> e | stack e", "b -> b.{k} | unstack k", "e.{e}.{a,b} -> f | concat 0 | stack e"]),
    )
    converter, kept = cw.Converter(source), []
    for text in draw(st.lists(line, min_size=2, max_size=7)):
        converter.rules = "\n".join([*kept, text])
        kept += [text] if set(converter.plan["status"]) == {"ok"} and len(converter.plan) < 100 else []
    converter.rules = "\n".join(kept)
    return source, converter


@pytest.mark.slow
@settings(max_examples=200)
@given(reversible_ports())
def test_tensors_have_the_planned_shapes_and_come_back_bit_for_bit(port):
    source, converter = port
    there = converter.state_dict()
    planned = dict(
        zip(converter.plan["key"], zip(converter.plan["shape"], converter.plan["dtype"], strict=True), strict=True)
    )
    assert {key: (tuple(each.shape), str(each.dtype).removeprefix("torch.")) for key, each in there.items()} == planned
    try:
        back = converter.inverse()
    except cw.CheckpointError as error:
        assert "int64" in str(error), converter.rules  # float64 does not hold every int64
    else:
        assert_bits(cw.Converter(there, rules=back).state_dict(), source)


@settings(max_examples=40)
@given(reversible_ports())
def test_an_export_holds_what_the_state_dict_does(tmp_path_factory, port):
    path = tmp_path_factory.mktemp("export") / "out.pt"
    port[1].export(path, progress=False)
    assert_bits(torch.load(path, weights_only=True), port[1].state_dict())


def test_converted_records_pickle_and_read_in_blocks_of_any_size(tmp_path):
    torch.save({"a": numbers(6, 10), "b": numbers(6, 10) + 1}, tmp_path / "in.pt")
    rules = "b -> c | copy | slice 1 1:8 | scale 3 | cast half\n{a,b} -> ab | concat 1 | transpose | cast bf16"
    converted = cw.Converter(tmp_path / "in.pt", rules=rules).checkpoint()
    for key, record in pickle.loads(pickle.dumps(converted.records)).items():
        blocks = [to_torch(block.copy()) for block in iter_blocks(record, 10)]
        assert torch.equal(torch.cat(blocks).view(record.shape), converted[key])
        assert torch.equal(to_torch(read_array(record.narrow(0, 2, 5))), converted[key][2:5])


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("a | drop", "throws tensors away"),
        ("a | slice 0 0:2", "throws values away"),
        ("a | cast float16", "cannot hold every float32"),
        ("a | add 1", "add -1 would not give back every bit"),
        ("a | scale 0", "throws values away"),
        ("a | call f", "cannot be run backwards"),
        ("a -> c", "collision"),
    ],
)
def test_inverse_names_the_rule_that_has_none(rule, cause):
    converter = cw.Converter({"a": numbers(40), "b": numbers(3)}, rules=f"b -> c\n{rule}", functions={"f": torch.neg})
    with pytest.raises(cw.CheckpointError, match=f"(?i)line 2.*{cause}|{cause}.*line 2"):
        converter.inverse()


def test_inverse_reads_like_the_rules_turned_round():
    source = {f"module.layer{i}.{name}": numbers(4, 2) for i in (1, 2) for name in ("gate_proj", "up_proj")}
    rules = "^module ->\nlayer{i} -> stages.{i-1}\n{gate,up}_proj -> fused | concat 0 | transpose | scale 2"
    assert cw.Converter(source, rules=rules).inverse().splitlines() == [
        "fused -> {gate_proj,up_proj} | scale 0.5 | transpose | split 0 4 4",
        "stages.{i} -> layer{i+1}",
        "^ -> module",
    ]
