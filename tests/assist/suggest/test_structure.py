import re

import pytest
import torch

import ckpt_widgets as cw


def renamed(tensors, *substitutions):
    for pattern, replacement in substitutions:
        tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    return tensors


def test_equal_layouts_need_no_rule(tensors, port):
    source = tensors({"{i}.weight": (4, 4), "{i}.bias": (4,), "h.{i}.norm1.weight": (4,), "h.{i}.norm2.weight": (4,)})
    assert port(source, source).rules == ""


def test_a_prefix_takes_one_line(tensors, port):
    expected = tensors({"layers.{i}.up.weight": (8, 4), "layers.{i}.down.weight": (4, 8), "head.weight": (9, 4)})
    assert port(renamed(expected, ("^", "module.")), expected).lines == ["^module ->"]
    assert port(expected, renamed(expected, ("^", "model."))).lines == ["^ -> model"]


def test_vocabulary_settles_layers_of_one_shape_whatever_the_file_order(tensors, port):
    source = tensors({f"h.{{i}}.attn.{name}.weight": (4, 4) for name in ("value", "dense", "key", "query")})
    expected = dict(sorted(renamed(source, ("dense", "o"), (r"\.(\w)\w*\.weight", r".\1_proj.weight")).items()))
    result = port(source, expected)
    assert (result.wrong, result.marked, len(result.lines)) == (set(), set(), 1)


@pytest.mark.parametrize("names", [("first_ln", "last_ln"), ("layernorm_before", "layernorm_after")])
def test_two_norms_of_one_size_are_marked(tensors, port, names):
    source = tensors({"h.{i}.norm_a.weight": (4,), "h.{i}.norm_b.weight": (4,)})
    expected = renamed(source, (r"norm_a\b", names[0]), (r"norm_b\b", names[1]))
    assert port(source, expected).marked == set(expected)


def test_twin_subtrees_do_not_vouch_for_themselves(tensors, port):
    source = tensors({f"h.{{i}}.{twin}.{name}.weight": (4, 4) for twin in ("oak", "elm") for name in "qkv"})
    expected = renamed(source, ("oak", "zinc"), ("elm", "iron"))
    assert port(source, expected).marked == set(expected)


def test_norms_follow_their_order_in_the_block_and_not_a_shared_word(tensors, port):
    source = tensors({"layers.{i}.ffn_norm.weight": (4,), "layers.{i}.attention_norm.weight": (4,)})
    expected = renamed(source, ("attention_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm"))
    assert not port(source, expected).wrong


@pytest.mark.parametrize(
    ("place", "formula"),
    [
        (lambda n: f"stages.{n + 1}", "{i+1}"),
        (lambda n: f"stages.{5 - n}", "{5-i}"),
        (lambda n: f"stages.{2 * n}", "{2*i}"),
        (lambda n: f"stages.{n // 3}.blocks.{n % 3}", "{i//3}.blocks.{i%3}"),
    ],
)
def test_numbers_are_shifted_reversed_and_staged(port, place, formula):
    source = {f"layers.{n}.conv.weight": torch.randn(n + 2, n + 1, 3, 3) for n in range(6)}
    expected = renamed(source, (r"layers\.(\d)", lambda match: place(int(match[1]))))
    result = port(source, expected)
    assert (result.wrong, result.lines) == (set(), [f"^layers.{{i}} -> stages.{formula}"])
    assert not port(expected, source).wrong


def test_equal_names_of_equal_shapes_do_not_hide_an_offset(tensors, port):
    source = tensors({"layers.{i}.fc.weight": (8, 4)}, i=5)
    assert not port(source, renamed(source, (r"\d", lambda match: str(int(match[0]) + 1)))).wrong


def test_uneven_stages_are_flattened(port):
    blocks = [(stage, block) for stage, depth in enumerate([1, 3, 2, 5]) for block in range(depth)]
    source = {f"stages.{stage}.{block}.conv.weight": torch.randn(stage + 2, 2, 3, 3) for stage, block in blocks}
    expected = {f"features.{n}.conv.weight": tensor for n, tensor in enumerate(source.values())}
    assert not port(source, expected).wrong
    assert not port(expected, source).wrong


def test_a_deeper_source_gives_its_first_layers(tensors, port):
    source = tensors({"layers.{i}.fc1.weight": (8, 4), "layers.{i}.q.weight": (4, 4)}, i=12)
    expected = renamed({key: t for key, t in source.items() if int(key.split(".")[1]) < 5}, ("layers", "h"))
    result = port(source, expected)
    assert (result.wrong, result.lines) == (set(), ["^layers -> h"])


def test_projections_are_fused_and_split_under_a_mark(tensors, port):
    rows = {"attn.q_proj": 8, "attn.k_proj": 4, "attn.v_proj": 4, "mlp.gate_proj": 12, "mlp.up_proj": 12}
    apart = tensors({f"h.{{i}}.{name}.weight": (count, 8) for name, count in rows.items()})
    fused = {}
    for n in range(3):
        fused[f"h.{n}.attn.qkv.weight"] = torch.cat([apart[f"h.{n}.attn.{x}_proj.weight"] for x in "qkv"])
        fused[f"h.{n}.mlp.up_gate_proj.weight"] = torch.cat(
            [apart[f"h.{n}.mlp.{x}_proj.weight"] for x in ("up", "gate")]
        )
    for source, expected in ((apart, fused), (fused, apart)):
        result = port(source, expected)
        assert (result.wrong, result.marked, len(result.lines)) == (set(), set(expected), 2)


def test_the_config_gives_the_heads_of_a_projection_stored_head_by_head(tensors, port, tmp_path):
    source = tensors({"h.{i}.attn.query_key_value.weight": (48, 16)})
    torch.save(source, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text('{"num_attention_heads": 2}')
    expected = {
        key.replace("query_key_value", f"{name}_proj"): tensor.view(2, 3, 8, 16)[:, at].reshape(16, 16)
        for key, tensor in source.items()
        for at, name in enumerate("qkv")
    }
    result = port(tmp_path, expected)
    assert not result.wrong
    assert "groups=2" in result.rules


def test_experts_are_stacked_in_numeric_order_and_back(tensors, port):
    shapes = {"w1": (6, 4), "w2": (4, 6), "w3": (6, 4)}
    apart = tensors({f"h.{{i}}.moe.experts.{{e}}.{name}.weight": shape for name, shape in shapes.items()}, e=12)

    def stack(layer, name):
        return torch.stack([apart[f"h.{layer}.moe.experts.{e}.{name}.weight"] for e in range(12)])

    stacked = {f"h.{n}.mlp.experts.gate_up_proj": torch.cat([stack(n, "w1"), stack(n, "w3")], 1) for n in range(3)}
    stacked |= {f"h.{n}.mlp.experts.down_proj": stack(n, "w2") for n in range(3)}
    assert not port(dict(sorted(apart.items())), stacked).wrong
    assert not port(stacked, apart).wrong


def test_square_weights_are_transposed_like_their_siblings_and_embeddings_are_not(tensors, port):
    source = tensors({"embed.weight": (8, 8), "h.{i}.attn.out.weight": (8, 8), "h.{i}.mlp.fc.weight": (16, 8)})
    result = port(source, {key: tensor if "embed" in key else tensor.T for key, tensor in source.items()})
    assert (result.wrong, result.marked) == (set(), set())


def test_a_bare_square_parameter_onto_a_linear_weight_is_marked(tensors, port):
    source = tensors({"text_projection": (8, 8), "fc.weight": (4, 8)})
    result = port(source, renamed(source, ("projection", "projection.weight")))
    assert result.marked == {"text_projection.weight"}
    assert "transpose" in result.rules.partition("# check:")[2]


def test_kernels_with_channels_last(tensors, port):
    expected = tensors(
        {"block_{i}.conv.weight": (4, 4, 3, 3), "block_{i}.dense.weight": (4, 4), "block_{i}.bn.weight": (4,)}
    )
    source = {key: t.permute(2, 3, 1, 0) if t.ndim == 4 else t.t() for key, t in expected.items()}
    source = renamed(source, ("bn.weight", "bn.scale"), ("weight", "kernel"), (r"\.", "/"))
    assert not port(source, expected).wrong


def test_what_has_no_partner_is_left_and_what_is_in_the_way_is_dropped(tensors, port):
    source = tensors({"net.{i}.fc.weight": (8, 4), "head.weight": (1000, 4), "pooler.weight": (5, 5)})
    expected = renamed({key: t for key, t in source.items() if "fc" in key}, ("net", "body"))
    result = port(
        source | {"net.0.fc.num_batches_tracked": torch.tensor(1)}, expected | tensors({"head.weight": (3, 4)})
    )
    assert (result.wrong, result.marked) == ({"head.weight"}, {"head.weight"})
    statuses = dict(zip(result.converter.plan["key"], result.converter.plan["status"], strict=True))
    assert statuses["pooler.weight"] == "unexpected"
    assert "num_batches_tracked$ | drop" in result.lines


def test_an_absent_head_is_copied_under_a_mark_unless_the_target_ties_it(tensors, port):
    source = tensors({"wte.weight": (50, 4)})
    expected = {"embed_tokens.weight": source["wte.weight"], "lm_head.weight": source["wte.weight"]}
    untied = port(source, expected)
    assert not untied.wrong
    assert "lm_head.weight" in untied.marked
    tied = port(source, expected, target=dict.fromkeys(expected, torch.zeros(50, 4)))
    assert not tied.wrong
    assert "copy" not in tied.rules


def test_one_saved_embedding_fills_the_encoder_the_decoder_and_the_head(tensors, port):
    source = tensors({"shared.weight": (50, 4)})
    names = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
    result = port(source, {f"{name}.weight": source["shared.weight"] for name in names})
    assert (result.wrong, len(result.lines)) == (set(), 1)


def test_a_padded_vocabulary_is_marked(tensors, port):
    source = tensors({"wte.weight": (50, 4)})
    result = port(source, {"embed_tokens.weight": torch.nn.functional.pad(source["wte.weight"], (0, 0, 0, 14))})
    assert (result.wrong, result.marked) == (set(), {"embed_tokens.weight"})


def test_floats_are_cast_and_integers_are_not(tensors, port):
    source = tensors({"h.{i}.fc.weight": (8, 4), "h.{i}.norm.weight": (4,)}) | {"steps": torch.arange(3)}
    result = port(source, {key: t.half() if "fc" in key else t for key, t in source.items()})
    assert (result.wrong, result.lines) == (set(), ["fc | cast float16"])


def test_quantized_weights_keep_their_scales(port):
    source = {}
    for name in (f"h.{n}.attn.{x}" for n in range(2) for x in ("query", "key")):
        source[f"{name}.weight"] = torch.randn(256, 256).to(torch.float8_e4m3fn)
        source[f"{name}.weight_scale_inv"] = torch.rand(2, 2)
    expected = renamed(source, ("query", "q_proj"), ("key", "k_proj"))
    converter = cw.Converter(source, {key: torch.empty_like(t, device="meta") for key, t in expected.items()})
    assert converter.suggest() == "{query,key} -> {q,k}_proj\n"


def test_quantized_weights_are_dequantized_for_a_plain_target(port):
    weight = torch.randn(256, 256).to(torch.float8_e4m3fn)
    source = {"h.0.query.weight": weight, "h.0.query.weight_scale_inv": torch.full((2, 2), 0.5)}
    result = port(source, {"h.0.q_proj.weight": (weight.float() / 2).bfloat16()})
    assert (result.wrong, result.lines[0]) == (set(), "^ | dequantize")


def test_positional_names_follow_the_file_order_where_nothing_else_fits(port):
    sizes = [3, 5, 5, 7, 2, 7, 7, 4]
    ours = ["oak", "elm", "ash", "fir", "yew", "bay", "fig", "box"]
    theirs = ["tin", "zinc", "gold", "iron", "lead", "neon", "boron", "argon"]
    source = {name: torch.randn(size, 2) for name, size in zip(ours, sizes, strict=True)}
    expected = {f"{name}.weight": tensor for name, tensor in zip(theirs, source.values(), strict=True)}
    assert not port(source, expected).wrong


def test_many_keys_get_the_rules_of_a_few():
    def converter(layers, experts):
        empty = torch.empty(6, 4, device="meta")
        source = {f"layers.{n}.experts.{e}.w1.weight": empty.clone() for n in range(layers) for e in range(experts)}
        return cw.Converter(
            source, {f"blk.{n + 1}.ffn_gate_exps.weight": empty.new_empty(experts, 6, 4) for n in range(layers)}
        )

    large = converter(100, 200)
    large.rules = large.suggest()
    assert large.rules == converter(3, 4).suggest()
    assert set(large.plan["status"]) == {"ok"}


def test_a_large_model_that_is_irregular_past_its_first_layers(port):
    source = {f"layers.{n}.fc.weight": torch.full((2, 1), float(n)) for n in range(3200)}
    expected = {f"stages.{n // 20}.{n % 20}.fc.weight": tensor for n, tensor in enumerate(source.values())}
    assert not port(source, expected).wrong


def test_no_target_is_an_error_that_says_so(tensors):
    with pytest.raises(cw.CheckpointError, match="need a target"):
        cw.Converter(tensors({"w": (2,)})).suggest()
