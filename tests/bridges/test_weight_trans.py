import subprocess
import sys

import numpy as np
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets import WeightTrans
from ckpt_widgets.core.errors import CheckpointWarning

pytestmark = pytest.mark.filterwarnings("error::ckpt_widgets.core.errors.CheckpointWarning")

SOURCE = {
    "old.weight": torch.arange(6.0).reshape(2, 3).bfloat16(),
    "same.bias": torch.ones(2, dtype=torch.float64),
    "same.steps": torch.tensor(2**40 + 1),
}
TARGET = {"new.weight": torch.zeros(2, 3), "same.bias": torch.zeros(2), "same.steps": torch.tensor(0)}
EXPECTED = {"new.weight": SOURCE["old.weight"].float(), "same.bias": torch.ones(2), "same.steps": SOURCE["same.steps"]}


class Renaming(WeightTrans):
    def source2target_rule(self, key):
        return key.replace("old", "new")


@pytest.fixture
def files(tmp_path):
    def save(source=SOURCE, target=TARGET):
        torch.save(source, tmp_path / "source.pth")
        torch.save(target, tmp_path / "target.pth")
        return str(tmp_path / "source.pth"), str(tmp_path / "target.pth")

    return save


def assert_same(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close({key: torch.as_tensor(value) for key, value in found.items()}, expected, rtol=0, atol=0)


def test_it_prints_the_analysis(files, capsys):
    trans = WeightTrans(*files(SOURCE | {f"extra.{number}.w": torch.ones(1) for number in range(13)}))
    printed = capsys.readouterr().out
    assert printed == f"{trans}\n"
    assert "source: extra (81.2%), same (12.5%), old (6.2%)" in printed
    assert "2 of 16 source keys (12.5%)" in printed and "2 of 3 target keys (66.7%)" in printed
    assert "extra.9.w" in printed and "extra.10.w" not in printed and "new.weight" in printed
    assert (trans.source_type, trans.target_type, trans.target_keys) == ("torch", "torch", list(TARGET))
    assert_same(trans.target_weight, TARGET)


@pytest.mark.parametrize("save_type", [None, "torch"])
def test_a_pth_holds_float32_tensors_and_exact_integers(files, tmp_path, save_type):
    (tmp_path / "out.v2.pth").write_text("an older result")
    assert Renaming(*files()).source2target(tmp_path / "out.v2", save_type) is None
    assert_same(torch.load(tmp_path / "out.v2.pth"), EXPECTED)


def test_each_hook_is_called_once_with_what_it_is_promised(files, tmp_path):
    calls = []

    class Recording(WeightTrans):
        def source2target_rule(self, key):
            calls.append(("rule", key))
            return "new.weight"

        def transfer_weight(self, key, source_weight):
            calls.append(("transfer", key))
            assert type(source_weight) is np.ndarray
            source_weight += 1
            return super().transfer_weight(key, source_weight)

    trans = Recording(*files())
    arrays = trans.source2target(str(tmp_path / "out"), "dict")
    assert calls == [("rule", "old.weight"), *(("transfer", key) for key in TARGET)]
    assert all(type(array) is np.ndarray for array in arrays.values())
    assert_same(arrays, {key: tensor + 1 for key, tensor in EXPECTED.items()})
    assert_same(trans.source_weight, SOURCE)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("source", "prefix"),
    [
        ({"state_dict": SOURCE, "epoch": 3}, ["state_dict"]),
        ({"model": {"state_dict": SOURCE}}, ["model", "state_dict"]),
        ({"state_dict": TARGET, "nets": {"g": SOURCE, "d": TARGET}}, ["nets", "g"]),
        ({"student": TARGET, "teacher": SOURCE}, "teacher"),
    ],
)
def test_prefixes(files, tmp_path, source, prefix):
    trans = Renaming(*files(source, {"model": TARGET}), prefix, ["model"])
    assert trans.source_keys == list(SOURCE)
    assert trans.target_weight["model"]["new.weight"].shape == trans.target_weight["new.weight"].shape == (2, 3)
    trans.source2target(tmp_path / "flat")
    assert_same(torch.load(tmp_path / "flat.pth"), EXPECTED)
    trans.source2target(tmp_path / "nested", nest=True)
    assert_same(torch.load(tmp_path / "nested.pth")["model"], EXPECTED)


def test_a_wrong_prefix_names_the_groups(files):
    with pytest.raises(cw.CheckpointError, match="no group 'weights'"):
        WeightTrans(*files({"net": SOURCE, "epoch": 1}), ["weights"])


def test_averaged_copies_keep_their_keys(files):
    weights = {"fc.weight": torch.ones(2), "ema.fc.weight": torch.zeros(2)}
    assert_same(WeightTrans(*files(weights, weights)).source2target("", "dict"), weights)


@pytest.mark.parametrize("rule", [lambda key: None, lambda key: "elsewhere", lambda key: {}[key]])
def test_a_key_that_lands_nowhere_is_reported_and_dropped(files, capsys, rule):
    trans = WeightTrans(*files())
    trans.source2target_rule = rule
    with pytest.warns(CheckpointWarning, match=r"1 target key unfilled.*new.weight"):
        assert list(trans.source2target("", "dict")) == ["same.bias", "same.steps"]
    assert "Dropped old.weight" in capsys.readouterr().out


def test_a_mismatch_and_a_collision_warn_and_are_written(files, tmp_path):
    trans = Renaming(*files(SOURCE | {"new.weight": torch.ones(3, 2)}))
    with pytest.warns(CheckpointWarning) as caught:
        trans.source2target(tmp_path / "out")
    mismatch, collision = (str(warning.message) for warning in caught)
    assert "new.weight has the shape [3, 2], but the target's is [2, 3]" in mismatch
    assert "old.weight, new.weight all become new.weight" in collision
    assert caught[0].filename == __file__
    assert torch.load(tmp_path / "out.pth")["new.weight"].shape == (3, 2)


def test_a_forgotten_return_is_an_error(files, tmp_path):
    trans = Renaming(*files())
    trans.transfer_weight = lambda key, weight: None
    with pytest.raises(cw.CheckpointError, match=r"transfer_weight returns for new.weight"):
        trans.source2target(tmp_path / "out")


def test_changes_to_the_attributes_count(files):
    trans = Renaming(*files({"state_dict": SOURCE}), ["state_dict"])
    trans.source_weight = trans.source_weight["state_dict"]
    trans.source_weight["same.bias"] *= 3
    trans.source_keys.remove("same.steps")
    trans.target_keys.remove("same.steps")
    assert_same(
        trans.source2target("", "dict"), {"new.weight": EXPECTED["new.weight"], "same.bias": torch.full([2], 3.0)}
    )


class Transposing(WeightTrans):
    def transfer_weight(self, key, source_weight):
        return source_weight.T


def test_there_and_back_through_real_paddle(tmp_path):
    paddle = pytest.importorskip("paddle")
    ours, theirs = torch.nn.Linear(3, 2), paddle.nn.Linear(3, 2)
    torch.save(ours.state_dict(), pth := str(tmp_path / "a.pth"))
    paddle.save(theirs.state_dict(), pdparams := str(tmp_path / "b.pdparams"))
    trans = Transposing(pth, pdparams)
    assert (trans.target_type, trans.target_weight["weight"].shape) == ("paddle", [3, 2])
    trans.source2target(str(tmp_path / "out"), "paddle")
    assert theirs.set_state_dict(paddle.load(str(tmp_path / "out.pdparams"))) == ([], [])
    np.testing.assert_allclose(theirs(paddle.ones([3])).numpy(), ours(torch.ones(3)).detach(), atol=1e-6)

    Transposing(tmp_path / "out.pdparams", pth).source2target(tmp_path / "back", "torch")
    assert_same(torch.load(tmp_path / "back.pth"), ours.state_dict())
    with pytest.warns(CheckpointWarning) as caught:
        WeightTrans(pdparams, pth).source2target(tmp_path / "follows")
    assert "Override transfer_weight" in str(caught[0].message)
    assert (tmp_path / "follows.pdparams").exists()


def test_writing_for_paddle_needs_no_paddle(files, tmp_path):
    code = (
        "import sys; from ckpt_widgets import WeightTrans\n"
        f"WeightTrans{files(TARGET)}.source2target('out', 'paddle'); assert 'paddle' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_same(cw.Checkpoint(tmp_path / "out.pdparams"), TARGET)


def test_it_displays_as_the_editor_on_its_hooks(files):
    class Both(Renaming, Transposing):
        pass

    trans = Both(*files(SOURCE | {"spare": torch.ones(1)}))
    data, _ = trans._repr_mimebundle_()
    assert data["application/vnd.jupyter.widget-view+json"]["model_id"] == trans.editor.model_id
    plan = trans.editor.plan.set_index("key")
    assert (plan.loc["new.weight", "shape"], plan.loc["new.weight", "status"]) == ((3, 2), "shape_mismatch")
    assert plan.loc["spare", "status"] == "unexpected"

    trans.editor.rules = "old.weight | transpose\nspare | drop"
    assert trans.source2target("", "dict")["new.weight"].astype("float32").tolist() == [[0, 1, 2], [3, 4, 5]]
    trans.editor.close()


def test_transfer_weight_may_drop_a_key():
    class Dropping(Renaming):
        def transfer_weight(self, key, source_weight):
            return cw.DROP if key == "same.bias" else source_weight

    trans = Dropping(SOURCE, TARGET)
    with pytest.warns(CheckpointWarning, match="unfilled.*same.bias"):
        assert list(trans.source2target("", "numpy")) == ["new.weight", "same.steps"]
    assert "dropped" in set(trans.editor.plan["status"])
