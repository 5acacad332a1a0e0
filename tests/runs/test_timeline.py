import json
import shutil
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import ckpt_widgets as cw
from ckpt_widgets.cli import main
from ckpt_widgets.formats.files.location import FileReader, LocalPath
from ckpt_widgets.runs import measuring
from ckpt_widgets.runs.history import read_history
from ckpt_widgets.runs.names import find_series
from ckpt_widgets.runs.steps import Run
from ckpt_widgets.widgets.timeline import run_in
from tests.runs.made_runs import diverged_run, save_step, weights_at


@pytest.fixture
def bytes_read(monkeypatch):
    """By the name of the file's folder."""
    counts, read_into = Counter(), FileReader.read_into

    def counting(self, position, buffer):
        counts[LocalPath(self.file.name).parent.name] += buffer.nbytes
        read_into(self, position, buffer)

    monkeypatch.setattr(FileReader, "read_into", counting)
    return counts


def flagged(frame):
    return frame.loc[frame["flag"] != "", ["step", "key", "flag"]].to_numpy().tolist()


def test_the_verdict_on_a_jump_that_turns_into_nan(tmp_path):
    frame = cw.timeline(diverged_run(tmp_path))
    assert list(frame) == ["step", "key", "nan", "inf", "norm", "change", "flag"]
    assert flagged(frame) == [[100, "layers.1.weight", "jump"], [120, "layers.1.weight", "nan"]]
    first, *rest = frame.attrs["verdict"]
    assert first.startswith("The first bad step is 100: layers.1 jumped (layers.1.weight moved by 22")
    assert rest == ["The last sound step to resume from is 80 (checkpoint-80).", "Then at step 120, layers.1 had NaN."]


@pytest.mark.parametrize("block", [2**19, 16])
def test_the_figures_are_those_of_torch(block, monkeypatch):
    monkeypatch.setattr(measuring, "_BLOCK_ELEMENTS", block)
    monkeypatch.setattr(measuring, "_TASK_ELEMENTS", 4 * block)
    torch.manual_seed(0)
    steps = []
    for dtype in (torch.float32, torch.float32, torch.bfloat16):
        step = {"w": torch.randn(13, 11).to(dtype).T, "b": torch.randn(3), "c": torch.randn(3), "n": torch.tensor(5)}
        step |= {"moe.experts.w1": torch.randn(3, 9, 10), "empty": torch.ones(0, 2)}
        steps.append(step | {"tied": step["w"]})
    for row in cw.timeline(steps).itertuples():
        now, before = (steps[at][row.key].double() for at in (row.step, row.step - 1))
        change = ((now - before).norm() / before.norm()).nan_to_num().item() if row.step else np.nan
        assert (row.norm, row.change) == pytest.approx((now.norm().item(), change), nan_ok=True), row


def test_what_is_no_fault_and_what_is():
    def step(at, **more):
        fixed = {
            "attn.mask": np.full((2, 2), -np.inf),
            "bn.running_var": np.full(4, 1000.0**at),
            "gone.weight": np.ones((8, 8)),
        }
        return weights_at(at) | fixed | more

    assert flagged(cw.timeline([step(0), step(1), step(2)])) == []
    assert flagged(cw.timeline([step(0), step(1, **{"gone.weight": np.zeros((8, 8))})])) == [[1, "gone.weight", "zero"]]
    frame = cw.timeline([step(0, **{"gone.weight": np.full((8, 8), 1e6)})])
    assert (flagged(frame), frame.attrs["verdict"][1][:13]) == ([[0, "gone.weight", "huge"]], "No sound step")
    grown = cw.timeline([step(0), step(1, **{"gone.weight": np.ones((9, 8))})])
    assert (len(grown), grown.attrs["verdict"][1][:12]) == (12, "Not compared")


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        (["epoch_2.pth", "epoch_10.pth", "optimizer_3.pth", "best.pth", "epoch_7_ema.pth"], [2, 10]),
        (["epoch=0-step=9-val_loss=0.52.ckpt", "epoch=1-step=18-val_loss=nan.ckpt"], [9, 18]),
        (["epoch=0-step=9.ckpt", "epoch=0-step=9-v1.ckpt", "epoch=1-step=18.ckpt"], [9, 18]),
        (["resnet50_ckpt_009.pth.tar", "resnet50_ckpt_100.pth.tar"], [9, 100]),
        (["ckpt_500.pt", "ckpt_1k.pt", "ckpt_1.5k.pt"], [500, 1000, 1500]),
        (["ep1-ba40-rank0.pt", "ep2-ba80-rank0.pt"], [40, 80]),
        (["ep1-ba40-rank0.pt", "ep1-ba40-rank1.pt", "ep2-ba80-rank0.pt"], None),
        (["epoch_1_iter_5.pt", "epoch_1_iter_9.pt", "epoch_2_iter_5.pt"], [5, 9, 14]),
        (["epoch=0-step=5.ckpt", "epoch=0-step=9.ckpt", "epoch=1-step=9.ckpt", "epoch=1-step=12.ckpt"], [5, 9, 12]),
        (["model_5.h5", "model_10.h5"], [5, 10]),
        (["checkpoints/global_step5/", "checkpoints/global_step40/", "runs/"], [5, 40]),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], None),
        (["1_Pooling/", "2_Dense/", "3_Dense/"], None),
        (["layer_01-model_states.pt", "layer_02-model_states.pt"], None),
        (["model_index.json", "text_encoder_2/", "text_encoder_3/"], None),
    ],
)
def test_steps_by_their_names(names, numbers, tmp_path):
    for name in names:
        (tmp_path / name).mkdir(parents=True) if name.endswith("/") else (tmp_path / name).touch()
    assert (run_in(LocalPath(tmp_path)) and list(find_series(LocalPath(tmp_path)).entries)) == numbers


def test_a_last_file_that_is_later_than_every_step(tmp_path):
    for name, epoch in (("epoch_1", 1), ("epoch_2", 2), ("last", 3)):
        weights = {"w": torch.full((2, 2), np.nan if name == "last" else 1.0)}
        torch.save({"model": weights, "epoch": epoch, "loss": torch.tensor(1 / epoch)}, tmp_path / f"{name}.pth")
    history = read_history(Run(tmp_path))
    assert flagged(history.frame) == [[3, "w", "nan"]]
    assert history.losses.values == pytest.approx({1: 1, 2: 1 / 2, 3: 1 / 3})


@pytest.mark.parametrize("harm", ["cut", "empty", "no state", "no shard", "staged"])
def test_a_half_written_step_is_reported_and_skipped(harm, tmp_path):
    _, half, _ = (save_step(tmp_path, step) for step in (10, 20, 30))
    file = half / "model.safetensors"
    if harm == "cut":
        file.write_bytes(file.read_bytes()[:-8])
    elif harm == "no shard":
        file.rename(half / "model-00001-of-00002.safetensors")
    elif harm == "staged":
        half.rename(tmp_path / "tmp-checkpoint-20")
    else:
        (file if harm == "empty" else half / "trainer_state.json").unlink()
    with pytest.warns(cw.CheckpointWarning, match="checkpoint-20 is skipped"):
        assert set(cw.timeline(tmp_path)["step"]) == {10, 30}


def test_a_step_that_is_deleted_while_it_is_read(tmp_path, monkeypatch):
    run = Run(diverged_run(tmp_path))
    opened = run.open()
    monkeypatch.setattr(run, "open", lambda: opened)
    shutil.rmtree(tmp_path / "checkpoint-40")
    history = read_history(run)
    assert ([step.number for step in history.steps], len(history.skipped)) == ([20, 60, 80, 100, 120], 1)


def test_each_file_is_read_once_and_a_refresh_reads_what_is_new(tmp_path, bytes_read):
    def save(step):
        save_step(tmp_path, step, weights_at(step) | {"wide.weight": np.ones((1000, 700), "f4")})

    for step in (10, 20, 30):
        save(step)
    run = Run(tmp_path)
    history = read_history(run)
    assert [round(count / 2.8e6, 1) for count in bytes_read.values()] == [1, 1, 1]
    bytes_read.clear()
    history = read_history(run, history)
    save(40)
    history = read_history(run, history)
    assert {name for name, count in bytes_read.items() if count > 10_000} == {"checkpoint-30", "checkpoint-40"}
    pd.testing.assert_frame_equal(history.frame, cw.timeline(tmp_path))


def test_a_refresh_after_steps_were_deleted_or_written_again(tmp_path):
    view = cw.RunTimeline(diverged_run(tmp_path))
    assert "is 80" in view.summary[1]
    shutil.rmtree(tmp_path / "checkpoint-80")
    view.refresh()
    assert ("is 60" in view.summary[1], 80 in set(view.frame["step"])) == (True, True)
    for step in (100, 120):
        save_step(tmp_path, step)
    view.refresh()
    assert flagged(view.frame) == []


@pytest.mark.slow
def test_a_pool_of_processes_gives_the_same(tmp_path):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pd.testing.assert_frame_equal(cw.timeline(diverged_run(tmp_path), executor=pool), cw.timeline(tmp_path))


@pytest.mark.parametrize("layout", ["per expert", "stacked", "fused"])
def test_it_names_the_expert_that_went_first(layout, tmp_path):
    start = np.random.default_rng(0).normal(size=(2, 6, 16, 16)).astype("f4")
    for step in range(6):
        a, b = 0.1 * start[0, :, :2], 0.01 * step * start[1, :, :, :2]
        b[4] *= 500 if step >= 3 else 1
        b[1, 0, 0] = np.nan if step == 5 else 0
        if layout == "per expert":
            factors = {
                f"mlp.experts.{n}.up_proj.lora_{side}.weight": each[n]
                for side, each in (("A", a), ("B", b))
                for n in range(6)
            }
        elif layout == "stacked":
            factors = {"mlp.experts.up_lora_a": a, "mlp.experts.up_lora_b": b}
        else:  # PEFT puts the experts side by side in A, and interleaves them in B
            factors = {
                "mlp.experts.lora_A.weight": a.reshape(12, 16),
                "mlp.experts.lora_B.weight": b.transpose(1, 2, 0).reshape(16, 12),
            }
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file(
            {key: np.ascontiguousarray(each) for key, each in factors.items()}, folder / "adapter_model.safetensors"
        )
        config = {
            "peft_type": "LORA",
            "r": 2,
            "lora_alpha": 2,
            "target_parameters": ["mlp.experts.up_proj"] if layout == "fused" else [],
        }
        (folder / "adapter_config.json").write_text(json.dumps(config))
    first, then = cw.timeline(tmp_path).attrs["verdict"][-2:]
    assert first.startswith("Expert 4 went bad first, at step 3, in mlp.experts.")
    assert then == "Expert 1 followed at step 5."


@pytest.mark.parametrize(
    ("run", "cause"), [([], "no step"), ({"w": np.ones(1)}, "no run"), ("absent", "no folder"), (".", "no steps")]
)
def test_what_is_no_run(run, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cw.CheckpointError, match=cause):
        cw.timeline(run)


def test_the_command(tmp_path, capsys):
    assert main(["timeline", str(diverged_run(tmp_path)), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["first_bad"], report["last_sound"], len(report["rows"])) == (100, 80, 2)
    for step in (100, 120):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    assert main(["timeline", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("No NaN, infinity or jump")


def test_the_chart(tmp_path):
    ax = cw.plots.timeline(diverged_run(tmp_path))
    assert {marks.get_label(): marks.get_offsets().tolist() for marks in ax.collections} == {
        "jump": [[4, 1]],
        "nan": [[5, 1]],
    }
    assert ax.child_axes[0].lines[0].get_ydata()[0] == 2.5


@pytest.mark.parametrize(
    ("key", "factor", "at"), [("layers.1.weight", 224, 1), ("layers.1.weight", 3, 4), ("bias", 224, 4)]
)
def test_one_tensor_that_is_scaled(key, factor, at):
    steps = [weights_at(step) | {"bias": np.full(8, 1e-3, "f4")} for step in range(5)]
    for step in steps[at:]:
        step[key] *= factor
    assert flagged(cw.timeline(steps)) == [[step, key, "jump"] for step in range(at, 5)]


def save_training(folder, losses, spoilt_from=None):
    for step, loss in enumerate(losses):
        weights = {key: torch.from_numpy(values) for key, values in weights_at(step).items()}
        state = {index: {"exp_avg": torch.ones(8, 8), "exp_avg_sq": torch.ones(8, 8)} for index in range(3)}
        if spoilt_from is not None and step >= spoilt_from:
            state[1]["exp_avg_sq"][2, 3] = torch.inf
        optimizer = {"state": state, "param_groups": [{"params": [0, 1, 2]}]}
        torch.save({"model": weights, "optimizer": optimizer, "loss": loss}, folder / f"step_{step}.pt")
    return folder


def test_a_step_whose_optimizer_is_not_finite_is_not_one_to_resume_from(tmp_path):
    first, resume = cw.timeline(save_training(tmp_path, [1.0] * 5, spoilt_from=3)).attrs["verdict"]
    assert first == "The first bad step is 3: the optimizer's state had infinite values for layers.1.weight."
    assert "resume from is 2" in resume
    assert main(["timeline", str(tmp_path)]) == 1


@pytest.mark.parametrize(
    ("losses", "words"), [([1, 0.1, 0.04, 0.9, 0.9], ["0.9 at step 3, up from 0.04"]), ([1, 0.1, 1e-4, 0.01, 1e-3], [])]
)
def test_a_loss_has_risen_once_it_has_lost_much_of_its_progress(tmp_path, losses, words):
    _, *doubts = cw.timeline(save_training(tmp_path, losses)).attrs["verdict"]
    assert doubts == [f"The recorded loss is {each}." for each in words]


def test_the_step_to_resume_from_comes_before_the_loss_rose(tmp_path):
    verdict = cw.timeline(save_training(tmp_path, [1, 0.1, 0.9, 5, 9], spoilt_from=4)).attrs["verdict"]
    assert "resume from is 1" in verdict[1]


def test_a_zero_bias_may_start_to_move_when_the_learning_rate_steps_up():
    steps = [weights_at(1000 * size) | {"norm.bias": np.full(8, size, "f4")} for size in (0, 1e-4, 2e-4, 0.15)]
    assert not cw.timeline(steps)["flag"].any()


def test_weights_that_fade_away_are_mentioned():
    steps = [{key: values * 0.2**step for key, values in weights_at(step).items()} for step in range(5)]
    _, doubt = cw.timeline(steps).attrs["verdict"]
    assert doubt.startswith("At step 3, most matrices have shrunk to under 2%")
    assert len(cw.timeline(steps[:3]).attrs["verdict"]) == 1


def test_nan_in_another_network_makes_the_step_bad(tmp_path):
    for step in range(4):
        critic = {"fc.weight": torch.full((2, 2), torch.nan if step > 1 else 1.0)}
        weights = {key: torch.from_numpy(values) for key, values in weights_at(step).items()}
        torch.save({"model": weights, "critic": critic}, tmp_path / f"step_{step}.pt")
    (tmp_path / "optimizer_3.pt").touch()
    first, resume, unread, scope = cw.timeline(tmp_path).attrs["verdict"]
    assert first == "The first bad step is 2: critic had NaN in fc.weight." and "resume from is 1" in resume
    assert "optimizer_3.pt" in unread and "not for jumps: critic" in scope


def test_a_codebooks_counts_and_a_table_of_bounds_are_sound():
    bounds = np.array([1, np.inf], "f4")
    steps = [
        weights_at(step) | {"cluster_size": np.full(8, 99.0 * step, "f4"), "action_high": bounds} for step in range(3)
    ]
    assert not flagged(cw.timeline(steps))
    assert flagged(cw.timeline([step | {"pos_embed": bounds} for step in steps]))[0] == [0, "pos_embed", "inf"]
