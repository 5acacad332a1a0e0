import json

import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.analysis.findings import examine, findings, summarize_findings
from ckpt_widgets.analysis.layout import layout_frame
from ckpt_widgets.checks import check_dimensions
from ckpt_widgets.core.record import TensorRecord, computed_record
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.derived_blobs import UnreadableBlob

HUB_MODELS = [
    "openai-community/gpt2",
    "timm/resnet50.a1_in1k",
    "timm/resnet18.a1_in1k",
    "openai/whisper-tiny",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "facebook/detr-resnet-50",
]


def model(layers=6, name="layers.{}"):
    torch.manual_seed(0)
    weights = {"embed.weight": torch.randn(20, 16) * 0.02}
    for n in range(layers):
        prefix = name.format(n)
        weights |= {f"{prefix}.{part}.weight": torch.randn(16, 16) * 0.02 for part in ("q", "k")}
        weights |= {f"{prefix}.q.bias": torch.randn(16) * 0.02, f"{prefix}.norm.weight": 1 + torch.randn(16) * 0.1}
    return weights


def alarms(source):
    frame = findings(source)
    return [tuple(row) for row in frame.loc[frame["alarm"], ["key", "finding"]].to_numpy()]


def poke(value):
    return lambda w: w.flatten().index_fill(0, torch.tensor(3), value).reshape(w.shape)


@pytest.mark.parametrize(
    ("key", "damage", "expected"),
    [
        ("layers.2.q.weight", poke(torch.nan), ["nan"]),
        ("layers.2.q.bias", poke(-torch.inf), ["inf"]),
        ("layers.2.q.weight", lambda w: w * torch.nan, ["nan"]),
        ("layers.2.q.weight", torch.zeros_like, ["zero"]),
        ("embed.weight", torch.zeros_like, ["zero"]),
        ("layers.2.norm.weight", torch.zeros_like, ["zero"]),
        ("layers.2.q.weight", torch.ones_like, ["constant"]),
        ("layers.2.norm.weight", lambda w: torch.full_like(w, 0.5), ["constant"]),
        ("layers.2.q.weight", lambda w: w * 10, ["scale"]),
        ("layers.0.k.weight", lambda w: w / 1000, ["scale"]),
        ("layers.2.norm.weight", lambda w: w * 100, ["scale"]),
        ("layers.2.q.bias", lambda w: w * 1000, ["scale"]),
        ("embed.weight", poke(-70_000), ["float16"]),
        ("embed.weight", poke(65_504), []),
        ("layers.2.q.weight", lambda w: w * 3, []),
        ("layers.2.q.bias", torch.zeros_like, []),
        ("layers.2.norm.weight", torch.ones_like, []),
    ],
)
def test_one_damaged_tensor_is_the_only_alarm(key, damage, expected):
    weights = model()
    weights[key] = damage(weights[key])
    assert alarms(weights) == [(key, finding) for finding in expected]


@pytest.mark.parametrize(("layers", "name"), [(2, "h.{}"), (3, "h.{}"), (4, "block_{}"), (4, "params/Dense_{}/x")])
@pytest.mark.parametrize("factor", [100, 0.01])
def test_scale_among_few_or_oddly_named_siblings(layers, name, factor):
    weights, key = model(layers, name), name.format(1) + ".q.weight"
    weights[key] *= factor
    assert alarms(weights) == [(key, "scale")]


def test_duplicates_need_the_same_bits_in_index_order():
    weights = model()
    w = weights["layers.1.q.weight"]
    weights |= {"layers.4.q.weight": w.T.contiguous().T, "layers.5.q.weight": w.flip(0), "layers.2.k.weight": w.T}
    frame = findings(weights)
    assert frame[["key", "severity"]].to_numpy().tolist() == [["layers.4.q.weight", "warning"]]
    assert "layers.1.q.weight" in frame["message"][0]


def test_what_is_normal_gives_no_alarm():
    weights = model()
    for n in range(6):
        weights[f"layers.{n}.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
        weights[f"layers.{n}.attn.masked_bias"] = torch.tensor(-1e9)
        weights[f"layers.{n}.causal_mask"] = torch.full((8, 8), -torch.inf).triu(1)
        weights[f"layers.{n}.rotary.inv_freq"] = 1 / torch.arange(1, 17)
        weights[f"layers.{n}.bn.num_batches_tracked"] = torch.tensor(10**6)
        weights[f"layers.{n}.observer.min_val"] = torch.tensor(torch.inf)
        weights[f"layers.{n}.ls.gamma"] = torch.full((16,), 1e-5)
        weights[f"layers.{n}.q.lora_B.weight"] = torch.zeros(16, 4)
    weights |= {"lm_head.weight": weights["embed.weight"].clone(), "tied.weight": weights["layers.0.q.weight"]}
    weights |= {"position_ids": torch.arange(9), "cls_token": torch.zeros(1, 1, 16), "nothing": torch.ones(0)}
    assert alarms(weights) == []
    notes = findings(weights).set_index("key")["message"]
    assert "tied" in notes["lm_head.weight"] and "untrained" in notes["layers.0.q.lora_B.weight"]


def test_a_dead_factor_in_a_trained_adapter_and_a_nan_in_a_mask_are_alarms():
    weights = {"a.lora_B.weight": torch.zeros(8, 2), "b.lora_B.weight": torch.randn(8, 2)}
    assert alarms(weights | {"mask": torch.tensor([torch.nan])}) == [("mask", "nan"), ("a.lora_B.weight", "zero")]


def test_fresh_models_give_no_alarm():
    import timm
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    for made in (
        timm.create_model("resnet18"),
        timm.create_model("test_vit"),
        timm.create_model("test_convnext"),
        transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes)),
        transformers.GemmaForCausalLM(transformers.GemmaConfig(vocab_size=50, num_key_value_heads=1, **sizes)),
    ):
        assert alarms(made) == []


def test_the_place_of_nans_is_told_in_words():
    stacked = torch.randn(32, 6, 4)
    stacked[17:25, 0] = torch.nan
    frame = findings({"gate_lora_b": stacked})
    assert frame["message"].tolist() == ["32 of 768 values are NaN, at indices 17–24 of the first axis."]
    assert summarize_findings(frame) == "gate_lora_b holds NaN."


def test_tensors_without_values_do_not_stop_the_scan():
    weights = {"a": torch.ones(2, device="meta"), "b": torch.tensor([torch.nan])}
    assert alarms(weights) == [("b", "nan"), ("a", "unread")]
    assert alarms({"a": torch.ones(2, device="meta")}) == [("a", "unread")]


def test_an_unreadable_tensor_gives_its_reason():
    record = TensorRecord("float32", (2,), UnreadableBlob("m.gguf", 8, "Its quantization is unknown."))
    frame = findings(Contents({"state_dict": {"w": record}}))
    assert frame[["finding", "message"]].to_numpy().tolist() == [["unread", "Its quantization is unknown."]]


def test_the_sample_run_has_three_faults(tmp_path):
    assert [finding for _, finding in alarms(cw.samples.training_run(tmp_path))] == ["nan", "zero", "scale"]


def test_every_readable_case_of_the_corpus(shared):
    for name, case in json.loads((shared / "corpus/expected.json").read_text()).items():
        if "error" not in case:
            checkpoint = cw.Checkpoint(shared / "corpus" / case["path"])
            frame = findings(checkpoint)
            assert (
                layout_frame(checkpoint).index.equals(checkpoint.frame.index)
                and check_dimensions(checkpoint)["ok"].all()
            )
            assert ("gate_lora_b" in set(frame["key"])) == (name == "lora-moe-dump")
            assert set(cw.diff(checkpoint, checkpoint)["status"]) == {"same"}


@pytest.mark.hub
@pytest.mark.parametrize("name", HUB_MODELS)
def test_public_models_give_no_alarm(name):
    assert alarms(hub_file(name)) == []


def hub_file(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, "model.safetensors")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("google-t5/t5-small", ["shared.weight"]),
        ("timm/resnet18.a1_in1k", ["fc.weight", "conv1.weight"]),
        ("sentence-transformers/all-MiniLM-L6-v2", ["embeddings.word_embeddings.weight", "pooler.dense.weight"]),
    ],
)
def test_a_scaled_embedding_or_head_of_a_public_model_is_the_only_alarm(name, keys):
    checkpoint = cw.Checkpoint(hub_file(name))
    sound = checkpoint.stats()
    for key in keys:
        for factor in (1e4, 1e-4):
            stats = sound.copy()
            stats.loc[key, ["min", "max", "mean", "std", "norm"]] *= factor
            frame = findings(checkpoint, stats=stats).query("alarm and finding != 'float16'")
            assert frame[["key", "finding"]].to_numpy().tolist() == [[key, "scale"]]


@pytest.mark.parametrize("factor", [1e4, 1e-4])
@pytest.mark.parametrize("key", ["embed.weight", "head.weight", "pos_embed", "norm.weight"])
def test_a_tensor_without_siblings_is_judged_against_the_rest(key, factor):
    weights = model() | {"head.weight": torch.randn(3, 16) * 0.02, "pos_embed": torch.randn(1, 9, 16) * 0.02}
    weights["norm.weight"] = 1 + torch.randn(16) * 0.1
    weights[key] *= factor
    assert alarms(weights) == [(key, "scale")]


def test_what_was_not_judged_is_named():
    weights = model() | {"head.bias": torch.randn(9), "bn.running_var": torch.rand(9)}
    unjudged = examine(cw.Checkpoint(weights)).unjudged
    assert list(unjudged.index) == ["head.bias", "bn.running_var"]
    assert list(examine(cw.Checkpoint({"embed.weight": torch.randn(4, 4)})).unjudged.index) == ["embed.weight"]


@pytest.mark.parametrize(
    ("where", "words"),
    [((2, 5), "at [2, 5]"), ((slice(None), 5), "in all of column 5"), (3, "at index 3 of the first axis")],
)
def test_an_element_a_column_or_a_row_is_named(where, words):
    weight = torch.randn(8, 8)
    weight[where] = torch.inf
    assert findings({"w": weight})["message"][0].endswith(f"infinite, {words}.")


def test_a_read_that_fails_does_not_stop_the_scan():
    def fail():
        raise cw.CheckpointError("It is too large to unpack.")

    records = dict(cw.Checkpoint(model() | {"z": torch.tensor([torch.nan])}).records)
    records["layers.3.q.weight"] = computed_record(fail, "float32", (16, 16))
    frame = findings(Contents({"state_dict": records}))
    assert frame[["key", "finding"]].to_numpy().tolist() == [["z", "nan"], ["layers.3.q.weight", "unread"]]
    assert frame["message"][1] == "It is too large to unpack."


def test_each_stage_has_a_progress_of_its_own():
    weights, heard = model(), []
    weights["layers.4.q.weight"] = weights["layers.1.q.weight"].clone()
    examine(cw.Checkpoint(weights), progress=lambda done, total: heard.append(done / total), on_stage=heard.append)
    assert heard[heard.index("Checking for duplicates") :] == ["Checking for duplicates", 0, 1]


def test_a_config_that_disagrees_with_the_weights_is_an_error(tmp_path):
    weights = {f"model.{key}": value for key, value in model(layers=3).items()}
    save_file(weights, tmp_path / "model.safetensors")
    for layers, expected in ((3, []), (4, [("config.json", "config")])):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers}))
        assert alarms(tmp_path) == expected
    assert "num_hidden_layers is 4" in findings(tmp_path)["message"][0]


def test_a_shard_that_does_not_open_is_an_error(tmp_path):
    names = {"a.weight": "model-00001-of-00002.safetensors", "b.weight": "model-00002-of-00002.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    save_file({"a.weight": torch.randn(4, 4)}, tmp_path / names["a.weight"])
    (tmp_path / names["b.weight"]).write_bytes(b"cut")
    frame = findings(tmp_path)
    assert set(zip(frame["finding"], frame["severity"], strict=True)) == {("absent", "error")}
    assert names["b.weight"] in " ".join(frame["message"])


def test_the_optimizers_moments_are_judged_with_the_weights(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 5))
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    saved = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
    assert alarms(saved) == []
    optimizer.state[net[1].weight]["exp_avg"][1, 2] = torch.nan
    optimizer.state[net[0].bias]["exp_avg_sq"][0] = -1
    torch.save(saved, tmp_path / "last.pt")
    assert alarms(tmp_path / "last.pt") == [
        ("optimizer/state.2.exp_avg", "nan"),
        ("optimizer/state.1.exp_avg_sq", "negative"),
    ]
    for group in (None, "optimizer"):
        message = findings(cw.Checkpoint(tmp_path / "last.pt", group))["message"][0]
        assert message == "1 of 20 values is NaN, at [1, 2]. It is the optimizer's state of 1.weight."


def test_a_negative_variance_is_an_error():
    found = findings({"bn.running_var": torch.tensor([1.0, -0.5]), "log_running_var": torch.tensor([1.0, -0.5])})
    assert found[["key", "finding", "severity"]].to_numpy().tolist() == [["bn.running_var", "negative", "error"]]
