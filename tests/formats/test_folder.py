import argparse
import json
import os

import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw

INDEX = "model.safetensors.index.json"


def weights(fill=0.0):
    return {f"layer{index}.weight": torch.arange(6.0).reshape(2, 3) + index + fill for index in range(4)}


def save_shards(folder, tensors, count=2, index=True):
    homes = {key: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, key in enumerate(tensors)}
    for name in set(homes.values()):
        save_file({key: tensor for key, tensor in tensors.items() if homes[key] == name}, folder / name)
    if index:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=1))


def assert_holds(checkpoint, tensors):
    assert set(checkpoint) == set(tensors)
    assert all(torch.equal(checkpoint[key], tensors[key]) for key in tensors)


def said(checkpoint):
    return " ".join(checkpoint.problems)


def test_a_set_that_transformers_sharded_opens_by_folder_or_index(tmp_path):
    import transformers

    config = transformers.LlamaConfig(vocab_size=40, hidden_size=32, intermediate_size=8, num_hidden_layers=2)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path, max_shard_size="10kB")
    for source in (tmp_path, tmp_path / INDEX):
        checkpoint = cw.Checkpoint(source)
        assert_holds(checkpoint, model.state_dict())
        assert checkpoint.problems == [] and checkpoint.meta["config"]["hidden_size"] == 32
        assert checkpoint.files["tensors"].sum() == len(checkpoint) and len(checkpoint.files) > 2
        assert set(checkpoint.frame["file"]) == set(checkpoint.files["file"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_a_windows_editor_opens(tmp_path, encoding):
    save_shards(tmp_path, weights())
    text = (tmp_path / INDEX).read_text().replace('"model-', '".\\\\model-')
    (tmp_path / INDEX).write_text(text, encoding, newline="\r\n")
    for source in (tmp_path, tmp_path / INDEX):
        assert_holds(cw.Checkpoint(source), weights())
        assert cw.Checkpoint(source).problems == []


def test_a_missing_shard_is_refused(tmp_path):
    save_shards(tmp_path, weights())
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    for source in (tmp_path, tmp_path / INDEX):
        with pytest.raises(cw.CheckpointError, match=r"model-00002-of-00002\.safetensors is missing"):
            cw.Checkpoint(source)


def test_part_of_a_set_never_opens_without_a_word(tmp_path):
    save_shards(tmp_path, weights(), index=False)
    assert cw.Checkpoint(tmp_path).problems == []
    assert "one of 2 shards" in said(cw.Checkpoint(tmp_path / "model-00001-of-00002.safetensors"))
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert "only 1 of its 2 shards" in said(cw.Checkpoint(tmp_path))


def test_a_cut_shard_is_reported_in_a_folder_and_refused_by_index(tmp_path):
    save_shards(tmp_path, weights())
    os.truncate(tmp_path / "model-00002-of-00002.safetensors", 30)
    checkpoint = cw.Checkpoint(tmp_path)
    assert len(checkpoint) == 2 and "incomplete" in said(checkpoint)
    assert checkpoint.files["error"].notna().tolist() == [False, True]
    with pytest.raises(cw.CheckpointError, match="cut short"):
        cw.Checkpoint(tmp_path / INDEX)


@pytest.mark.parametrize("name", ["../secret.safetensors", "/secret.safetensors", "C:\\x", "https://host/x"])
def test_an_index_cannot_leave_its_folder(tmp_path, name):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(cw.CheckpointError, match="outside its folder"):
        cw.Checkpoint(tmp_path / INDEX)


def test_a_hub_snapshot_of_links_opens(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    save_shards(tmp_path / "blobs", weights())
    for number, path in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (tmp_path / "snapshot" / path.name).symlink_to(path.rename(path.with_name(str(number))))
    assert_holds(cw.Checkpoint(tmp_path / "snapshot" / INDEX), weights())


def test_the_index_settles_a_key_in_two_shards(tmp_path):
    save_shards(tmp_path, weights())
    first = {key: tensor for key, tensor in weights().items() if key[5] in "02"}
    save_file(first | {"layer1.weight": torch.zeros(2, 3)}, tmp_path / "model-00001-of-00002.safetensors")
    checkpoint = cw.Checkpoint(tmp_path)
    assert_holds(checkpoint, weights())
    assert "also holds layer1.weight" in said(checkpoint)


def test_a_trainer_folder_counts_its_weights_once(tmp_path):
    save_file(weights(), tmp_path / "model.safetensors")
    torch.save(weights(), tmp_path / "pytorch_model.bin")
    torch.save(argparse.Namespace(lr=0.1), tmp_path / "training_args.bin")
    torch.save({"state": {0: {"exp_avg": torch.ones(2)}}}, tmp_path / "optimizer.pt")
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    checkpoint = cw.Checkpoint(tmp_path)
    assert_holds(checkpoint, weights())
    assert checkpoint.problems == [] and checkpoint.files["error"].isna().all()
    assert checkpoint.files["tensors"].tolist() == [4, 1, 4, 0]
    assert set(checkpoint.groups) == {"state_dict", "pytorch_model.bin", "optimizer.pt"}


def test_a_copy_with_other_values_is_named(tmp_path):
    save_file(weights(), tmp_path / "model.safetensors")
    torch.save(weights() | {"layer2.weight": torch.zeros(2, 3)}, tmp_path / "pytorch_model.bin")
    checkpoint = cw.Checkpoint(tmp_path)
    assert_holds(checkpoint, weights())
    assert "pytorch_model.bin has 4 keys in common" in said(checkpoint) and "layer2.weight differs" in said(checkpoint)
    assert not checkpoint.groups["pytorch_model.bin"]["layer2.weight"].any()


def test_leftovers_of_an_earlier_save_are_named_and_not_shown(tmp_path):
    save_file(weights(9), tmp_path / "model.safetensors")
    os.utime(tmp_path / "model.safetensors", (1, 1))
    save_shards(tmp_path, weights(), count=2)
    save_shards(tmp_path, weights(9), count=3, index=False)
    checkpoint = cw.Checkpoint(tmp_path)
    assert_holds(checkpoint, weights())
    assert "model-*-of-00003.safetensors" in said(checkpoint) and "model.safetensors has 4 keys" in said(checkpoint)


def test_the_same_model_under_other_keys_is_not_added(tmp_path):
    save_file(weights(), tmp_path / "model.safetensors")
    save_file({f"net.{key}": tensor for key, tensor in weights().items()}, tmp_path / "consolidated.safetensors")
    checkpoint = cw.Checkpoint(tmp_path)
    assert_holds(checkpoint, weights())
    assert "consolidated.safetensors holds 4 tensors under other keys" in said(checkpoint)


def test_files_with_different_keys_are_one_model(tmp_path):
    first, second, *_ = ({key: tensor} for key, tensor in weights().items())
    save_file(first, tmp_path / "encoder.safetensors")
    torch.save(second, tmp_path / "head")
    (tmp_path / "lost.pt").write_text("<html>")
    checkpoint = cw.Checkpoint(tmp_path)
    assert_holds(checkpoint, first | second)
    assert "lost.pt is a web page" in said(checkpoint)


@pytest.mark.parametrize("pattern", ["rank{}.pt", "consolidated.0{}.pth", "mp_rank_0{}/model_optim_rng.pt", "tp_{}.pt"])
def test_rank_pieces_are_refused_or_joined(tmp_path, pattern):
    whole = {"w": torch.ones(4, 2), "out": torch.arange(8.0).reshape(2, 4), "norm": torch.ones(2)}
    for rank in range(2):
        path = tmp_path / pattern.format(rank)
        path.parent.mkdir(exist_ok=True)
        torch.save({"w": whole["w"].chunk(2)[rank], "out": whole["out"].chunk(2, 1)[rank], "norm": whole["norm"]}, path)
    with pytest.raises(cw.CheckpointError, match="rank pieces, not copies"):
        cw.Checkpoint(tmp_path)
    assert_holds(cw.Checkpoint(tmp_path, join={"out": 1, "no*": None, "*": 0}), whole)
    with pytest.raises(cw.CheckpointError, match="out differs between the ranks"):
        cw.Checkpoint(tmp_path, join={"*": None})["out"]
    with pytest.raises(cw.CheckpointError, match=r"norm .* do not join along axis 1"):
        cw.Checkpoint(tmp_path, join=1)


def test_a_gap_in_the_ranks_is_not_joined(tmp_path):
    for rank in (0, 1, 3):
        torch.save({"w": torch.ones(2)}, tmp_path / f"rank{rank}.pt")
    with pytest.raises(cw.CheckpointError, match="rank 2"):
        cw.Checkpoint(tmp_path, join=0)


def test_equal_values_do_not_prove_a_copy(tmp_path):
    for name in ("left.pt", "right.pt"):
        torch.save({"w": torch.zeros(2, 2)}, tmp_path / name)
    assert "rank piece" in said(cw.Checkpoint(tmp_path))
    assert cw.Checkpoint(tmp_path, join=0)["w"].shape == (4, 2)


def test_a_run_opens_on_its_last_step_and_a_pipeline_on_all_parts(tmp_path):
    for step in (500, 1000):
        (tmp_path / f"step-{step}").mkdir()
        save_file(weights(step), tmp_path / f"step-{step}/model.safetensors")
    assert_holds(cw.Checkpoint(tmp_path), weights(1000))
    assert "step-1000 is shown" in said(cw.Checkpoint(tmp_path))
    (tmp_path / "model_index.json").write_text("{}")
    assert len(cw.Checkpoint(tmp_path)) == 8
    assert_holds(cw.Checkpoint(tmp_path, group="step-500"), weights(500))


def test_a_folder_without_weights_says_so(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(cw.CheckpointError, match="holds no checkpoint"):
        cw.Checkpoint(tmp_path)


def test_a_pipeline_names_a_variant_by_the_group_that_opens_it(tmp_path):
    (tmp_path / "unet").mkdir()
    (tmp_path / "model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    for name, dtype in (("", torch.float32), (".fp16", torch.float16)):
        save_file({"w": torch.ones(2, dtype=dtype)}, tmp_path / f"unet/diffusion_pytorch_model{name}.safetensors")
    (problem,) = cw.Checkpoint(tmp_path).problems
    assert "in another dtype" in problem
    assert cw.Checkpoint(tmp_path, group=problem.split("'")[1])["w"].dtype == torch.float16
