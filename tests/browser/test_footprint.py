import pytest
from playwright.sync_api import expect
from safetensors import safe_open

MODEL = """
import numpy as np, ckpt_widgets as cw
random = np.random.default_rng(0)
keys = [f"layers.{n}.{name}.weight" for n in range(4) for name in ("up", "down")]
model = {key: random.standard_normal((64, 256), "f4") for key in keys}
model |= {"embed.weight": random.standard_normal((99, 256), "f4"), "norm.weight": np.ones(256, "f4")}
model["layers.2.down.weight"][:, ::128] = 30
"""


@pytest.mark.slow
def test_measure_keep_and_export(notebook, tmp_path):
    widget = notebook.show(f"{MODEL}cw.Footprint(model)")
    widget.get_by_role("button", name="4-bit groups").click()
    widget.get_by_role("button", name="Measure").click()
    worst = widget.get_by_label("Modules that suffer most").get_by_role("row").nth(1)
    expect(worst).to_contain_text("layers.2.down")
    worst.click()
    expect(worst.get_by_role("checkbox")).to_be_checked()
    expect(widget.get_by_label("The whole model, quantized")).to_contain_text("1 module kept")

    path = tmp_path / "out.safetensors"
    path.write_text("something else")
    widget.get_by_label("Folder").fill(str(path))
    widget.get_by_role("button", name="Export quantized").click()
    widget.get_by_role("button", name="Replace it").click()
    report = widget.locator(".footprint-report")
    expect(report).to_contain_text("out.safetensors")
    with safe_open(path, "numpy") as file:
        assert {key for key in file.keys() if key.endswith("weight")} == {  # noqa: SIM118
            *("layers.2.down.weight", "embed.weight", "norm.weight")
        }
    worst.click()
    expect(report).to_be_hidden()


@pytest.mark.slow
def test_the_what_if_says_that_a_filter_is_on(notebook):
    widget = notebook.show(f"{MODEL}cw.Footprint(model)")
    expect(widget).to_contain_text("of everything")
    widget.get_by_role("searchbox").fill("down")
    expect(widget).to_contain_text("of the selected tensors")


def test_a_measurement_goes_stale_with_its_live_model(notebook):
    widget = notebook.show(
        "import torch, ckpt_widgets as cw\nlive = torch.nn.Sequential(torch.nn.Linear(500, 500))\ncw.Footprint(live)"
    )
    widget.get_by_role("button", name="Measure").click()
    totals = widget.get_by_label("The whole model, quantized")
    expect(totals).to_contain_text("1 MB as stored")
    notebook.run("live.half();")
    expect(widget).to_contain_text("The model has changed since it was measured.")
    expect(totals).to_be_hidden()
    widget.get_by_role("button", name="Measure").click()
    expect(totals).to_contain_text("501 kB as stored")


def test_names_stay_readable_in_a_narrow_widget(notebook):
    widget = notebook.show(
        f"{MODEL}import ipywidgets\nipywidgets.Box([cw.Footprint(model)], layout={{'width': '440px'}})"
    )
    assert widget.get_by_role("columnheader", name="Module").bounding_box()["width"] >= 120
