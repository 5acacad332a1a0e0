import math

import pytest
import torch

import ckpt_widgets as cw
from tests.runs.trainings import DIVERGING, SOUND

pytestmark = pytest.mark.slow


def train(training, folder):
    losses = {}
    for step, weights, losses[step] in training.run():
        torch.save({"model": weights, "loss": losses[step]}, folder / f"step_{step}.pth")
    return cw.timeline(folder), losses


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_training_gives_no_alarm(name, tmp_path):
    frame, losses = train(SOUND[name], tmp_path)
    assert losses[100] < losses[0]
    assert set(frame["flag"]) == {""}
    assert len(frame.attrs["verdict"]) == 1


@pytest.mark.parametrize("name", DIVERGING)
def test_a_diverging_training_is_flagged_by_the_time_its_loss_explodes(name, tmp_path):
    frame, losses = train(DIVERGING[name], tmp_path)
    exploded = min(step for step, loss in losses.items() if math.isnan(loss) or loss > 10 * losses[0])
    first = frame.loc[frame["flag"] != "", "step"].min()
    assert 50 < first <= exploded
    has_risen_before = name == "adam, slowly"
    assert f"to resume from is {first - 10 - 10 * has_risen_before} " in frame.attrs["verdict"][1]


def test_the_folder_of_a_real_trainer(tmp_path):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=12, save_steps=4, logging_steps=2, warmup_steps=6, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    logged = {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row}
    view = cw.RunTimeline(tmp_path)
    assert view.summary == ["No NaN, infinity or jump in the tensors of 3 steps, from 4 to 12."]
    assert view._timeline.summary().losses == [logged[4], logged[8], logged[12]]


@pytest.mark.filterwarnings("ignore")
def test_the_folder_of_a_real_lightning_run(tmp_path):
    import lightning
    from lightning.pytorch import callbacks, loggers

    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            self.log("train_loss", loss := self.layer(batch).square().mean())
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saving = callbacks.ModelCheckpoint(save_top_k=-1, save_last=True)
    options = {"logger": loggers.CSVLogger(tmp_path), "callbacks": [saving], "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=3, log_every_n_steps=1, accelerator="cpu", **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4, 4)))
    view = cw.RunTimeline(tmp_path)
    assert view.summary == ["No NaN, infinity or jump in the tensors of 3 steps, from 4 to 12."]
    assert view._timeline.summary().losses == pytest.approx(losses[3::4])
