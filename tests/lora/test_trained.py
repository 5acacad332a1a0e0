"""The outlier limits, on adapters that were really trained. benchmarks/bench_adapters.py has more of them."""

import pytest

import ckpt_widgets as cw
from tests.lora.training import trained_adapters

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(("model_type", "optimizer"), [("llama", "AdamW"), ("qwen3_moe", "SGD")])
def test_a_sound_adapter_gives_no_alarm_and_a_blown_up_module_does(model_type, optimizer):
    for adapter in trained_adapters(model_type, optimizer, steps=(1, 40)):
        assert set(cw.lora_experts(adapter)["flag"]) <= {"", "dead"}
    key = next(key for key in adapter if "layers.2.self_attn.q_proj.lora_B" in key)
    flags = cw.lora_experts({**adapter, key: 100 * adapter[key]}, scale=2).set_index("key")["flag"]
    assert flags[key] == "outlier"
