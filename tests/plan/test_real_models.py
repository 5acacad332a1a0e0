"""Trained models from the Hub load strictly into another library's layout, and give the same outputs."""

from pathlib import Path

import nbformat
import pytest
import torch

import ckpt_widgets as cw

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::ckpt_widgets.core.errors.CheckpointWarning")]

GPT2_RULES = """\
attn.bias | drop
{c_attn,mlp} | transpose
attn.c_attn -> {q,k,v} | split 0
{attn.c_proj,mlp.c_fc,mlp.c_proj} -> {out,up,down}
ln_{n} -> norm{n}
^{h,wte,wpe,ln_f} -> {blocks,tokens,positions,norm}
"""


def plain_gpt():
    """The model that the notebook defines."""
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "port_gpt2.ipynb", as_version=4)
    names = {}
    exec(next(cell.source for cell in notebook.cells if "model" in cell.metadata.get("tags", [])), names)
    return names["GPT"]()


def test_timm_resnet50_into_transformers():
    import timm
    from transformers import ResNetConfig, ResNetForImageClassification

    source = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    target = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
    rules = Path(__file__).parent / "pairs" / "timm-resnet50-to-transformers.rules"
    target.load_state_dict(cw.Converter(source, target, rules).state_dict(), strict=True)
    images = torch.randn(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(target(images).logits, source(images))


def test_gpt2_into_plain_linear_layers():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = plain_gpt()
    converter = cw.Converter(hf_hub_download("openai-community/gpt2", "model.safetensors"), model, GPT2_RULES)
    assert [message.split()[:3] for message in converter.warnings] == [["blocks.#.out.weight", "is", "square"]]
    converter.rules += "out | transpose"
    model.load_state_dict(converter.state_dict(), strict=True, assign=True)
    ids = torch.tensor([[464, 2068, 7586, 21831, 18045]])
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")(ids).logits
        torch.testing.assert_close(model(ids), expected, rtol=1e-4, atol=1e-3)
