import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt_widgets as cw
from ckpt_widgets.assist.suggest import suggestions
from ckpt_widgets.assist.suggest.values import fingerprints
from ckpt_widgets.core.blobs import ArrayBlob

ONE_TO_ONE = {
    "square transpose": (lambda w: w.T, "transpose"),
    "rope to halves": (lambda w: w.view(2, 6, 2, 24).transpose(1, 2).reshape(24, 24), "rope_to_halves 2"),
    "rope to pairs": (lambda w: w.view(3, 2, 4, 24).transpose(1, 2).reshape(24, 24), "rope_to_pairs 3"),
    "heads regrouped": (lambda w: w.view(4, 3, 2, 24).transpose(0, 1).reshape(24, 24), "permute 0 2 1 3"),
    "columns interleaved": (lambda w: w.view(24, 2, 12).transpose(1, 2).reshape(24, 24), "permute 0 2 1 3"),
    "halves swapped": (lambda w: w.roll(12, 0), "concat 0"),
    "heads apart": (lambda w: w.T.reshape(24, 4, 6), "reshape"),
    "gain offset": (lambda w: w + 1, "add 1"),
    "scaled": (lambda w: w * 0.125, "scale 0.125"),
    "padded": (lambda w: torch.cat([w, torch.zeros(8, 24)]), "pad 0 32"),
    "cut": (lambda w: w[:20], "slice 0 0:20"),
    "cast": (lambda w: w.bfloat16(), "cast bfloat16"),
}


@pytest.mark.parametrize(("change", "op"), ONE_TO_ONE.values(), ids=ONE_TO_ONE)
def test_values_find_what_shapes_hide(tensors, port, change, op):
    source = tensors({"h.{i}.w.weight": (24, 24), "h.{i}.norm.weight": (5,), "h.{i}.fc.weight": (3, 5)})
    result = port(source, {key: change(t) if ".w." in key else t for key, t in source.items()}, values=True)
    assert (result.wrong, result.marked) == (set(), set())
    assert op in result.rules


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("flip", [False, True])
def test_fusions_in_any_order_and_grouping(tensors, port, groups, flip):
    apart = tensors({f"h.{{i}}.attn.{name}.weight": (8, 8) for name in "qkv"})
    apart |= {key.replace("weight", "bias"): torch.zeros(8) for key in apart}
    fused = {}
    for key in (f"h.{n}.attn.{{}}.{leaf}" for n in range(3) for leaf in ("weight", "bias")):
        whole = torch.cat([apart[key.format(name)].unflatten(0, (groups, -1)) for name in "qvk"], 1).flatten(0, 1)
        fused[key.format("qkv")] = whole.t() if flip else whole
    for source, expected in ((apart, fused), (fused, apart)):
        result = port(source, expected, values=True)
        assert (result.wrong, result.marked) == (set(), set())
        assert len(result.lines) <= 2


def test_a_split_whose_parts_are_then_rotated(tensors, port):
    fused = tensors({"h.{i}.qkv.weight": (36, 5)})
    apart = {}
    for key, whole in fused.items():
        for name, part in zip("qkv", whole.chunk(3), strict=True):
            turned = part if name == "v" else part.view(2, 3, 2, 5).transpose(1, 2).reshape(12, 5)
            apart[key.replace("qkv", name)] = turned
    assert not port(fused, apart, values=True).wrong
    assert not port(apart, fused, values=True).wrong


def test_values_overrule_names(tensors, port):
    source = tensors({f"h.{{i}}.{name}.weight": (4, 4) for name in "qkv"})
    for names in ("qvk", "kvq"):
        expected = {key[:4] + names["qkv".index(key[4])] + key[5:]: t for key, t in source.items()}
        assert not port(source, expected, values=True).wrong


def test_a_tensor_that_the_target_holds_several_times_is_copied(tensors, port):
    source = tensors({"time.weight": (4, 3), "h.{i}.fc.weight": (2, 3)})
    expected = {key: t for key, t in source.items() if "fc" in key}
    expected |= {f"h.{n}.time.weight": source["time.weight"].clone() for n in range(3)}
    result = port(source, expected, values=True)
    assert (result.wrong, len(result.lines)) == (set(), 2)


def test_a_layer_that_differs_where_the_rest_agree_is_marked(tensors, port):
    source = tensors({"h.{i}.fc.weight": (8, 4), "head.weight": (3, 4)})
    expected = {f"net.{key}": torch.randn(3, 4) if "head" in key else t for key, t in source.items()}
    assert port(source, expected, values=True).marked == {"net.head.weight"}


def test_constant_tensors_prove_nothing():
    source = {f"h.{n}.{name}.weight": torch.ones(4) for n in range(2) for name in ("norm_a", "norm_b")}
    target = {f"h.{n}.{name}.weight": torch.ones(4) for n in range(2) for name in ("ln_x", "ln_y")}
    found = suggestions(cw.Converter(source, target).as_plan())
    assert found
    assert all(each.question and each.evidence == "structure" for each in found)


def test_a_fresh_target_is_not_read(tensors, monkeypatch):
    source, target = (tensors({f"{name}.{{i}}.weight": (64, 64)}, i=150) for name in ("a", "b"))
    opened, real_open = [], ArrayBlob.open
    monkeypatch.setattr(ArrayBlob, "open", lambda blob: opened.append(blob) or real_open(blob))
    monkeypatch.setattr(fingerprints, "iter_blocks", None)
    rules = cw.Converter(*({key: t.numpy() for key, t in side.items()} for side in (source, target))).suggest()
    assert rules.startswith("^a -> b")
    assert 0 < len(opened) < 20


_SEGMENTS = st.sampled_from(
    ["a", "b", "ab", "0", "1", "10", "01", "w1", "weight", "x y", "#", "{i}", '"', "é", "a|b", "->", "$"]
)
_KEYS = st.lists(st.lists(_SEGMENTS, min_size=1, max_size=4).map(".".join), min_size=8, max_size=8, unique=True)


@settings(max_examples=120, deadline=None)
@given(_KEYS, _KEYS, st.lists(st.booleans(), min_size=8, max_size=8))
def test_any_renaming_is_recovered_from_values(ours, theirs, flips):
    values = torch.arange(32.0).view(8, 2, 2)
    source = dict(zip(ours, values.clone(), strict=True))
    expected = {key: t.T if flip else t for key, t, flip in zip(theirs, values, flips, strict=True)}
    converter = cw.Converter(source, expected)
    converter.rules = converter.suggest()
    got = converter.checkpoint()
    assert all(torch.equal(got[key], tensor) for key, tensor in expected.items())


@pytest.mark.slow
@settings(max_examples=120, deadline=None)
@given(
    _KEYS,
    _KEYS,
    st.lists(st.sampled_from([(), (0,), (2,), (4,), (2, 2), (2, 4), (4, 2), (2, 2, 2)]), min_size=16, max_size=16),
)
def test_suggested_rules_never_make_a_plan_that_is_refused(ours, theirs, shapes):
    source = {key: torch.randn(shape) for key, shape in zip(ours, shapes, strict=False)}
    converter = cw.Converter(source, {key: torch.randn(shape) for key, shape in zip(theirs, shapes[8:], strict=True)})
    converter.rules = "".join(f"{each.text}\n" for each in suggestions(converter.as_plan()))
    converter.checkpoint(missing="skip", unexpected="drop")
