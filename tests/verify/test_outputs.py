"""`ok` means that outputs were compared, and agree."""

import pytest
import torch
from torch import nn

import ckpt_widgets as cw

EXAMPLE = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))


class Giving(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.fc, self.result = nn.Linear(4, 4), result

    def forward(self, x):
        return self.result(self.fc(x))


def both(hidden):
    return {"hidden": hidden, "pooled": hidden[:, 0]}


def verified(theirs, ours, **options):
    source, target = Giving(theirs), Giving(ours)
    return cw.Converter(source, target).verify(source, target, EXAMPLE, **options)


@pytest.mark.parametrize(
    ("ours", "is_ok"),
    [
        (lambda h: h[:, 0], True),
        (lambda h: (h[:, 0], h), True),
        (lambda h: {"pooled": h[:, 0], "more": h.sum()}, True),
        (lambda h: h.transpose(1, 2), True),
        (lambda h: h.mean(1), False),
        (lambda h: h.sum(), False),
        (lambda h: None, False),
        (lambda h: (h, h.mean(1)), False),
        (lambda h: (h.sum(), h), False),
        (lambda h: {"hidden": h[:, 0], "pooled": h}, False),
        (lambda h: h * torch.nan, False),
    ],
)
def test_outputs_are_paired_and_every_pair_must_agree(ours, is_ok):
    report = verified(both, ours)
    assert report.ok is is_ok and report.proposal is None


def test_zeros_and_a_square_transpose_prove_nothing():
    assert "only zeros" in verified(lambda h: h * 0, lambda h: h * 0).notes[0]
    assert not verified(lambda h: h[:, :4], lambda h: h[:, :4].mT, repair=False)


@pytest.mark.parametrize("outputs", [0, ("hidden", -2), (lambda result: result["hidden"], "0")])
def test_outputs_says_which(outputs):
    assert verified(both, lambda h: (h, h.mean(1)), outputs=outputs).ok


def test_outputs_works_on_a_recording_and_names_what_there_is(tmp_path):
    source, target = Giving(both), Giving(lambda h: {"hidden": h, "pooled": h.mean(1)})
    path = cw.record_outputs(source, EXAMPLE, tmp_path / "outputs.safetensors")
    assert cw.Converter(source, target).verify(path, target, outputs="hidden").ok
    with pytest.raises(cw.CheckpointError, match="no output 'logits': it has hidden, pooled"):
        cw.Converter(source, target).verify(source, target, EXAMPLE, outputs="logits")


def test_a_norm_that_holds_its_activation_is_no_fault():
    class NormAndActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    source = nn.Sequential(nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.ReLU(), nn.Conv1d(5, 2, 1))
    target = nn.Sequential(nn.Conv1d(5, 5, 1), NormAndActivation(5), nn.Identity(), nn.Conv1d(5, 2, 1))
    report = cw.Converter(source, target).verify(source, target, EXAMPLE)
    assert report.ok and report.proposal is None and report.first_divergence is None
    assert report.frame["status"].tolist() == ["agrees", "differs", "agrees"]


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_large_fill_hides_no_error(fill):
    def masking(function):
        return lambda hidden: function(hidden).masked_fill(torch.arange(4) == 0, fill)

    assert verified(masking(torch.tanh), masking(torch.tanh)).ok
    assert not verified(masking(torch.tanh), masking(torch.sin), repair=False).ok


def test_an_output_that_depends_on_no_weight_proves_nothing():
    class Echoing(Giving):
        def forward(self, x):
            return x, super().forward(x)

    source, target = Giving(lambda x: x), Echoing(lambda x: x.mean(1))
    source.forward = lambda x: x + 0 * source.fc(x)
    report = cw.Converter(source, target).verify(source, target, EXAMPLE, repair=False)
    assert not report.ok and "depend on no weight" in str(report)


def test_two_inputs_with_the_same_values_are_varied_alike():
    class Labelled(Giving):
        def forward(self, x, labels):
            return super().forward(x) - labels

    source, target = Labelled(torch.tanh), Labelled(torch.tanh)
    report = cw.Converter(source, target).verify(source, target, (EXAMPLE, EXAMPLE.clone()), repair=False)
    assert report.ok and "1 other batch" in str(report)


def test_the_other_batch_keeps_the_token_that_ends_a_text():
    class Pooling(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens)[0, self.find_end(tokens[0])]

    source, target = Pooling(50, 4), Pooling(50, 4)
    source.find_end, target.find_end = lambda row: (row == 49).int().argmax(), torch.argmax
    report = cw.Converter(source, target).verify(source, target, torch.tensor([[0, 7, 3, 20, 11, 49]]), repair=False)
    assert report.ok and "1 other batch" in str(report)
