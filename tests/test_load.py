import warnings
from collections import OrderedDict
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckpt_widgets as cw
from ckpt_widgets.verify import in_place

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")


class Vision(nn.Module):
    def __init__(self, channels=3, side=4, classes=20, depth=2):
        super().__init__()
        self.cls_token = nn.Parameter(torch.randn(1, 1, 8))
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + side * side, 8))
        self.patch_embed = nn.Conv2d(channels, 8, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8)) for _ in range(depth))
        self.head = nn.Linear(8, classes)


class Language(nn.Module):
    def __init__(self, words=30, context=16, tied=False):
        super().__init__()
        self.table, self.pos_emb = nn.Embedding(words, 8), nn.Embedding(context, 8)
        self.mix, self.out = nn.Linear(8, 8), nn.Linear(8, words)
        if tied:
            self.out.weight = self.table.weight


def wrapped(model):
    return {f"module.{key}": tensor for key, tensor in model.state_dict().items()}


def having(report, status):
    return sorted(report.frame.index[report.frame["status"] == status])


def assert_same(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_checkpoint_that_fits_loads_in_place_and_in_silence(tmp_path):
    trained, model = Vision(), Vision()
    torch.save({"state_dict": wrapped(trained), "ema": wrapped(ema := Vision()), "epoch": 3}, tmp_path / "last.pth")
    addresses = [each.data_ptr() for each in model.parameters()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = cw.load(model, tmp_path / "last.pth", strict=True)
    assert_same(model, trained.state_dict())
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert list(report.frame.index) == list(model.state_dict())
    assert report.frame.loc["head.bias"].tolist() == ["loaded", "module.head.bias", "renamed"]
    assert report.unused == []
    cw.load(model, tmp_path / "last.pth", group="ema")
    assert_same(model, ema.state_dict())


@pytest.mark.parametrize("state_of", [nn.Module.state_dict, wrapped])
@pytest.mark.parametrize("classes", [10, 19, 40])
def test_an_image_model_is_adapted_and_its_rules_repeat_that(state_of, classes):
    trained, model = Vision(), Vision(channels=1, side=6, classes=classes, depth=3)
    fresh, source = deepcopy(model), state_of(trained)
    with pytest.warns(cw.CheckpointWarning) as caught:
        report = cw.load(model, source)
    assert all(key in str([each.message for each in caught]) for key in ("pos_embed", "6 tensors"))
    assert having(report, "adapted") == ["patch_embed.weight", "pos_embed"]
    assert [key.split(".")[0] for key in having(report, "kept")] == ["blocks"] * 4 + ["head"] * 2
    assert [key.removeprefix("module.") for key in report.unused] == ["head.weight", "head.bias"]
    assert torch.equal(model.head.weight, fresh.head.weight)
    assert torch.equal(model.pos_embed[:, 0], trained.pos_embed[:, 0])
    torch.testing.assert_close(model.patch_embed.weight, trained.patch_embed.weight.sum(1, keepdim=True))

    assert_same(model, cw.Converter(source, fresh, report.rules).state_dict(missing="target"))
    again = cw.load(fresh, source, report.rules, adapt=False)
    assert again.rules == report.rules and again.frame.equals(report.frame)
    assert_same(model, fresh.state_dict())


def test_without_adapt_other_sizes_are_kept():
    report = cw.load(Vision(channels=1, side=6), wrapped(Vision()), adapt=False)
    assert (having(report, "kept"), having(report, "adapted")) == (["patch_embed.weight", "pos_embed"], [])


@pytest.mark.parametrize("tied", [False, True])
def test_a_vocabulary_grows_with_its_head_but_text_positions_are_no_image(tied):
    trained, model = Language(tied=tied), Language(words=33, context=64, tied=tied)
    report = cw.load(model, wrapped(trained))
    assert having(report, "adapted") == ["out.bias", "out.weight", "table.weight"]
    assert having(report, "kept") == ["pos_emb.weight"]
    for key in having(report, "adapted"):
        old, new = trained.state_dict()[key], model.state_dict()[key]
        torch.testing.assert_close(new, torch.cat([old, *[old.mean(0, keepdim=True)] * 3]))
    assert (model.out.weight is model.table.weight) == tied


def test_a_convolution_inside_the_model_is_no_stem():
    def network(width):
        return nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, 8, 1))

    report = cw.load(network(1), network(3))
    assert having(report, "adapted") == [] and having(report, "loaded") == ["1.bias"]


def test_a_tied_model_takes_the_embedding_of_an_untied_source():
    trained, model = Language(), Language(tied=True)
    with pytest.warns(cw.CheckpointWarning, match="ties out.weight to table.weight"):
        report = cw.load(model, trained)
    assert torch.equal(model.table.weight, trained.table.weight)
    assert report.unused == ["out.weight"]


def test_an_old_head_does_not_go_into_a_new_one_of_its_shape():
    def network(**head):
        return nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(8, 8) for _ in range(4)), **head})

    trained = network(vocab_transform=nn.Linear(8, 8), projector=nn.Linear(8, 30))
    report = cw.load(network(pre_classifier=nn.Linear(8, 8), classifier=nn.Linear(8, 2)), trained)
    assert {key.split(".")[0] for key in having(report, "kept")} == {"pre_classifier", "classifier"}


def test_a_renamed_layer_beside_a_new_head_is_loaded_and_an_unlike_name_is_a_guess():
    trained, model = Vision(), Vision(classes=3)
    trained.layernorm, model.norm = nn.LayerNorm(8), nn.LayerNorm(8)
    trained.mask_token = nn.Parameter(torch.ones(1, 8))
    trained.neck, model.bridge = nn.Linear(7, 5), nn.Linear(7, 5)
    frame = cw.load(model, trained).frame
    assert frame.loc["norm.weight"].tolist() == ["loaded", "layernorm.weight", "renamed"]
    assert frame.loc["bridge.weight"].tolist() == ["loaded", "neck.weight", "guessed"]


def test_spare_layers_take_one_line_and_two_fitting_copies_are_a_guess():
    report = cw.load(Vision(), wrapped(Vision(depth=5)))
    assert report.rules == "^module ->\n^blocks.{2,3,4} | drop  # not in the model\n"
    with pytest.warns(cw.CheckpointWarning, match="teacher onto no prefix fits as well"):
        cw.load(Vision(), nn.ModuleDict({"student": Vision(), "teacher": Vision()}))


def test_a_model_that_holds_its_own_ema_loads_both():
    trained, model = (nn.ModuleDict({"model": Vision(), "ema": Vision()}) for _ in range(2))
    cw.load(model, trained.state_dict(), strict=True)
    assert_same(model, trained.state_dict())


def test_a_guess_is_warned_of():
    model = nn.Sequential(OrderedDict(fc=nn.Linear(2, 3)))
    with pytest.warns(cw.CheckpointWarning, match="Guessed 1 rule.*line 1"):
        report = cw.load(model, nn.Linear(2, 3), "^ -> fc  # check")
    assert set(report.frame["how"]) == {"guessed"}


@pytest.mark.parametrize("other", [{"classes": 5}, {"side": 2}, {"depth": 3}, {"depth": 1}])
def test_strict_refuses_and_changes_nothing(other):
    model = Vision()
    before = deepcopy(model.state_dict())
    with pytest.raises(cw.CheckpointError, match="model is unchanged"):
        cw.load(model, Vision(**other), strict=True)
    assert_same(model, before)


@pytest.mark.parametrize("name", ["head", "classifier"])
def test_strict_names_a_new_head_once_and_takes_the_rules_that_keep_it(name):
    source = {key.replace("head", name): each for key, each in wrapped(Vision(classes=5)).items()}
    with pytest.raises(cw.CheckpointError, match=r"unchanged: 2 keys of another shape \(head.weight, head.bias\)\. "):
        cw.load(Vision(), source, strict=True)
    report = cw.load(Vision(), source)
    assert report.frame.at["head.weight", "how"] == "it is [5, 8], and the model has [20, 8]"
    assert cw.load(Vision(), source, report.rules, strict=True).frame.equals(report.frame)
    with pytest.raises(cw.CheckpointError, match="4 keys not in the source"):
        cw.load(Vision(depth=3), source, report.rules, strict=True)


def test_an_error_half_way_restores_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(in_place, "_BATCH_BYTES", 100)
    monkeypatch.setattr(in_place, "_SHELF_MEMORY", 100)
    model, source = Vision().half(), Vision().state_dict()
    source["head.bias"][-1] = 1e9
    before = deepcopy(model.state_dict())
    with pytest.raises(cw.CheckpointError, match="overflows"):
        cw.load(model, source)
    with warnings.catch_warnings(), pytest.raises(cw.CheckpointWarning):
        warnings.simplefilter("error")
        cw.load(model, Vision(classes=3))
    assert_same(model, before)


def test_a_model_can_load_its_own_tensors_swapped(monkeypatch):
    monkeypatch.setattr(in_place, "_BATCH_BYTES", 1)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    wanted = nn.Sequential(*reversed(deepcopy(model))).state_dict()
    cw.load(model, model.state_dict(), "{0,1} -> {1,0}")
    assert_same(model, wanted)


def test_a_model_on_the_meta_device_is_filled_whole_or_not_at_all(tmp_path):
    trained = Vision()
    save_file(trained.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model, other = Vision(), Vision(classes=3)
    cw.load(model, tmp_path / "model.safetensors")
    assert_same(model, trained.state_dict())
    with pytest.raises(cw.CheckpointError, match="meta device"):
        cw.load(other, trained)
    assert all(each.is_meta for each in other.parameters())


def test_a_buffer_that_stays_on_the_meta_device_is_named():
    with torch.device("meta"):
        model = nn.Linear(2, 3)
        model.register_buffer("table", torch.ones(4), persistent=False)
    with pytest.warns(cw.CheckpointWarning, match="holds table.*still on the meta device"):
        cw.load(model, nn.Linear(2, 3))


def test_mistakes_are_explained():
    with pytest.raises(cw.CheckpointError, match=r"load\(model, source\)"):
        cw.load("last.pth", Vision())
    with pytest.raises(cw.CheckpointError, match=r"Nothing in .* fits the model"):
        cw.load(nn.Linear(5, 7), {"a": torch.ones(2, 3, 4)})


def test_the_report_draws_itself_and_opens_the_editor():
    report = cw.load(Vision(classes=3), wrapped(Vision()) | {"<script>": torch.ones(77)})
    page = report._repr_html_()
    assert "&lt;script&gt;" in page and "blocks.#.#.weight" in page
    assert page.index("<td>kept") < page.index("<td>unused") < page.index("<td>loaded")
    assert "12 loaded, 2 kept; 3 source keys unused" in repr(report)
    assert report.editor.rules == report.rules


def test_load_into_writes_a_converters_tensors():
    trained, model = Vision(), Vision().double()
    converter = cw.Converter(wrapped(trained), rules="^module ->\nhead.bias | drop")
    with pytest.warns(cw.CheckpointWarning, match="keeps its values: head.bias"):
        converter.load_into(model)
    assert torch.equal(model.head.weight, trained.head.weight.double())
    with pytest.raises(cw.CheckpointError, match="unexpected"):
        converter.load_into(Vision(depth=1))


@pytest.mark.slow
def test_a_torch_checkpoint_loads_into_paddle():
    paddle = pytest.importorskip("paddle")
    trained = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    model = paddle.nn.Sequential(paddle.nn.Linear(3, 5), paddle.nn.Linear(5, 2))
    assert set(cw.load(model, trained).frame["status"]) == {"loaded"}
    outputs = torch.from_numpy(model(paddle.ones([1, 3])).numpy())
    torch.testing.assert_close(outputs, trained(torch.ones(1, 3)))


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_resnet_loads_as_timm_loads_it():
    timm = pytest.importorskip("timm")
    from huggingface_hub import hf_hub_download

    model = timm.create_model("resnet18", in_chans=1, num_classes=10)
    report = cw.load(model, hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert (having(report, "adapted"), having(report, "kept")) == (["conv1.weight"], ["fc.bias", "fc.weight"])
    wanted, image = timm.create_model("resnet18.a1_in1k", True, in_chans=1, num_classes=10), torch.randn(1, 1, 64, 64)
    torch.testing.assert_close(model.eval().forward_features(image), wanted.eval().forward_features(image))


class Scaled(nn.Linear):
    state = None

    def get_extra_state(self):
        return self.state or {"scale": 1.0}

    def set_extra_state(self, state):
        self.state = state


def test_extra_state_is_loaded_and_taken_back_after_an_error(tmp_path, monkeypatch):
    source, model = (nn.Sequential(Scaled(2, 2)) for _ in range(2))
    source[0].state = {"scale": 5.0}
    torch.save(wrapped(source), tmp_path / "a.pt")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(in_place, "_load", lambda *_: 1 / 0)
        cw.load(model, tmp_path / "a.pt")
    assert model[0].state == {"scale": 1.0}
    cw.load(model, tmp_path / "a.pt", strict=True)
    assert model[0].state == {"scale": 5.0}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("axis", [0, 2, None])
@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_norm_is_folded_into_a_plain_layer(weight_norm, axis):
    source, model = (nn.Sequential(nn.Conv1d(4, 5, 3), nn.Conv1d(5, 4, 1)) for _ in range(2))
    for parameter in weight_norm(source[0], dim=axis).parameters():
        parameter.data *= 3
    cw.load(model, source.state_dict(), strict=True)
    torch.testing.assert_close(model(rows := torch.randn(1, 4, 9)), source(rows))


@pytest.mark.slow
def test_a_tensor_does_not_go_to_another_layer_for_its_size_alone():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    source, model = (
        transformers.LlamaModel(transformers.LlamaConfig(**sizes, vocab_size=9, num_key_value_heads=n)) for n in (2, 1)
    )
    kept = having(cw.load(model, source), "kept")
    assert kept == [f"layers.{n}.self_attn.{name}_proj.weight" for n in range(2) for name in "kv"]
    config = transformers.BertConfig(**sizes, vocab_size=9)
    report = cw.load(transformers.BertForQuestionAnswering(config), transformers.BertForPreTraining(config))
    assert having(report, "kept") == ["qa_outputs.bias", "qa_outputs.weight"]


def test_extra_state_reaches_a_wrapped_module_and_is_named_where_nothing_takes_it():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    class Telling(nn.Linear):
        def get_extra_state(self):
            return "told"

    source, model = (nn.Sequential(checkpoint_wrapper(Scaled(2, 2)), Telling(2, 2)) for _ in range(2))
    source[0]._checkpoint_wrapped_module.state = {"scale": 5.0}
    with pytest.warns(cw.CheckpointWarning, match=r"cannot take it: 1\._extra_state"):
        cw.load(model, source.state_dict())
    assert model[0].state == {"scale": 5.0}


def test_two_factors_are_not_taken_for_a_weight_norm():
    factors = {f"0.parametrizations.weight.original{n}": torch.ones(shape) for n, shape in enumerate([(4, 2), (2, 6)])}
    report = cw.load(nn.Sequential(nn.Linear(6, 4)), factors | {"0.bias": torch.ones(4)})
    assert having(report, "kept") == ["0.weight"]
