import re

import pytest
import timm
import torch
import transformers

import ckpt_widgets as cw

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
MODELS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "t5": {"d_model": 16, "num_layers": 2, "d_ff": 24},
    "whisper": {"encoder_layers": 1, "decoder_layers": 1},
    "resnet": {},
    **dict.fromkeys(["bert", "llama", "vit", "mixtral", "gpt_neox"], SMALL | {"num_key_value_heads": 2}),
}
OWNERS = {"Norm": "normalization", "Conv[12]d": "convolution", "Embedding": "embedding", "Attention": "attention"}
OWNERS["MLP|Mlp|DenseActDense|Intermediate|Output$|Moe|EncoderLayer|DecoderLayer"] = "feed-forward"


def kind_by_class(model, key):
    """The truth that the classes of the layer and of its ancestors tell, which a file does not have."""
    path = key.split(".")[:-1]
    if not path and re.search("pos_embed|cls_token", key):
        return "embedding"
    if "relative_attention_bias" in key:  # an Embedding by class, but a term of the attention scores
        return "attention"
    for depth in range(len(path), 0, -1):
        name = type(model.get_submodule(".".join(path[:depth]))).__name__.replace("SelfOutput", "Attention")
        if kind := next((kind for pattern, kind in OWNERS.items() if re.search(pattern, name)), None):
            return kind
    return "other"


@pytest.mark.parametrize("name", [*MODELS, "timm/resnet50", "timm/vit_tiny_patch16_224"])
def test_kinds_agree_with_layer_classes(name):
    with torch.device("meta"):
        if name in MODELS:
            model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **MODELS[name]))
        else:
            model = timm.create_model(name.removeprefix("timm/"))
    kinds = cw.Checkpoint(model).frame["kind"].to_dict()
    assert kinds == {key: kind_by_class(model, key) for key in kinds}


def test_a_bias_in_a_sequential_follows_its_own_weight():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.GroupNorm(2, 4), torch.nn.Linear(4, 4))
    assert cw.Checkpoint(model).frame["kind"].tolist() == ["convolution"] * 2 + ["normalization"] * 2 + ["other"] * 2


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_parametrized_layer_keeps_its_kind(name):
    layer = getattr(torch.nn.utils.parametrizations, name)(torch.nn.Conv1d(3, 4, 3))
    assert set(cw.Checkpoint(torch.nn.Sequential(layer)).frame["kind"]) == {"convolution"}
