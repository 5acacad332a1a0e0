import torch

import ckpt_widgets as cw


def test_the_summary_counts_what_an_adapter_changed(tmp_path):
    adapter = {"fc.lora_A.weight": torch.ones(2, 4), "fc.lora_B.weight": torch.ones(4, 2)}
    converter = cw.Converter({"fc.weight": torch.eye(4)}, adapter=adapter, adapter_scale=1)
    assert "1 changed by the adapter" in str(converter.export(tmp_path / "merged.safetensors"))
