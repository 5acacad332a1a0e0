import torch

import ckpt_widgets as cw

GPT = {
    "h.0.attn.bias": torch.ones(50),
    "h.0.attn.c_attn.weight": torch.ones(4, 12),
    "h.0.attn.c_proj.weight": torch.ones(4, 4),
    "h.0.ln.weight": torch.ones(4),
}


def test_a_module_has_one_size_at_every_depth():
    sizes = [cw.Footprint(GPT, depth=depth).frame["nbytes"].to_dict() for depth in (3, 4)]
    assert sizes[0] == {"h.0.attn": 456, "h.0.ln": 16}
    assert sizes[1] == {"h.0.attn.bias": 200, "h.0.attn.c_attn": 192, "h.0.attn.c_proj": 64, "h.0.ln": 16}


def test_what_if_follows_the_module_that_is_picked():
    footprint = cw.Footprint(GPT, prune=0.5)
    footprint._panel.pick("h.0.attn.c_attn")
    assert footprint.what_if() == footprint._panel.estimate()
    assert footprint.what_if().nbytes == 472 - 96
    assert footprint.what_if(module="h.0.ln").nbytes == 472 - 8
