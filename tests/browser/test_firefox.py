from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckpt_widgets as cw
from tests.browser.firefox import PROGRAM, firefox
from tests.browser.hosts import build_front_end
from tests.browser.other_hosts import ViewCommand
from tests.toy_model import toy_model


@pytest.mark.slow
@pytest.mark.skipif(PROGRAM is None, reason="Firefox is not installed")
def test_a_live_explorer_and_a_saved_page(tmp_path):
    build_front_end()
    model = toy_model()
    model["layers.3.attn.q_proj.weight"][2, 5] = np.nan
    save_file(model, tmp_path / "a.safetensors")
    with closing(cw.CheckpointExplorer(model)) as explorer:
        saved = explorer.save_html(tmp_path / "a.html", scan=True)
    with ViewCommand(tmp_path, "a.safetensors") as server, firefox(tmp_path / "profile") as page:
        for url in (saved.as_uri(), server.printed_url()):
            page.send("Navigate", url=url)
            page.type("[type=search]", "layers.3.attn")
            page.find(".selected-totals", "1 of 38 tensors")
            page.click("[role=tab]", "Tensors")
            page.click("[data-panel=tree] [role=row] .clip", "q_proj")
            page.find(".inspector", "8 × 8")
        page.click(".inspector button", "Go to it")
        page.find("[aria-label=Element]", "[2, 5] = NaN")
        page.click("[role=tab]", "Map keys")
        page.type(".cm-content", "layers -> blocks")
        page.find("[data-panel=editor]", "blocks.")
