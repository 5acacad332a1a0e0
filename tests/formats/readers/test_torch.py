import argparse
import pickle
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import ckpt_widgets as cw
from ckpt_widgets.core.dtypes import NUMPY
from tests.formats.readers.checks import assert_holds, random
from tests.fuzz.seeds import tar_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
both_layouts = pytest.mark.parametrize("zipped", [True, False])


def save(saved, folder, zipped=True, **options):
    torch.save(saved, folder / "m.pt", _use_new_zipfile_serialization=zipped, **options)
    return folder / "m.pt"


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))
    return path


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(3))
        self.gain = torch.nn.Parameter(torch.rand(4))
        self.table = torch.rand(4)
        self.rnn = torch.nn.LSTM(4, 4)
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(4)])

    def forward(self, x):
        return self.blocks[0](self.rnn(x)[0]) * self.gain + self.table


def views():
    base = torch.from_numpy(random(6, 8, 10))
    parts = {"base": base, "tied": base, "slice": base[1:4, ::2, 3], "permuted": base.permute(2, 0, 1)}
    rotated = torch.complex(base[0], base[1])
    lazy = {"conj": rotated.conj(), "neg": rotated.conj().imag.clone()._neg_view()}
    return parts | lazy | {"broadcast": base[0, 0].expand(3, 10), "scalar": base[2, 2, 2], "empty": torch.ones(0, 3)}


@both_layouts
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_views(tmp_path, zipped, protocol):
    checkpoint = assert_holds(save(views(), tmp_path, zipped, pickle_protocol=protocol), views())
    assert (checkpoint.frame["tied_to"].dropna().to_dict(), checkpoint.problems) == ({"tied": "base"}, [])


@both_layouts
def test_every_dtype(tmp_path, zipped):
    bits = torch.arange(64, dtype=torch.uint8)
    state = {name: (bits % 2 if name == "bool" else bits * 3).view(getattr(torch, name)) for name in NUMPY}
    assert not assert_holds(save(state, tmp_path, zipped), state).problems


def test_sparse_and_quantized(tmp_path):
    dense = torch.from_numpy(random(4, 6)).relu()
    scales, zeros = torch.rand(4, dtype=torch.float64) + 0.1, torch.arange(4)
    state = {
        "coo": dense.to_sparse(),
        "hybrid": dense.to_sparse(1),
        "repeats": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        "none": torch.zeros(2, 2).to_sparse(),
        "half": dense.bfloat16().to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 3)),
        "bsc": dense.to_sparse_bsc((2, 3)),
        "batched": torch.stack([dense, dense * 2]).to_sparse_csr(),
        **{
            str(kind): torch.quantize_per_tensor(dense, 0.3, 2, kind)
            for kind in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
        },
        "odd nibbles": torch.quantize_per_channel(dense[:, :5], scales.float(), zeros / 3, 0, torch.quint4x2),
        "channels": torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
        "float zeros": torch.quantize_per_channel(dense, scales.float(), zeros / 3, 0, torch.quint8),
    }
    checkpoint = assert_holds(save(state, tmp_path), state)
    assert list(checkpoint.frame["dtype"][["csr", "channels"]]) == ["sparse_csr", "qint8"]
    assert not checkpoint.problems


@both_layouts
def test_a_whole_module_gives_its_state_dict(tmp_path, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    assert_holds(save(model, tmp_path, zipped), model.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_whole_quantized_module_shows_its_packed_weights(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)))
    packed = {
        f"0._packed_params._packed_params.{n}": each for n, each in enumerate((model[0].weight(), model[0].bias()))
    }
    checkpoint = assert_holds(save(model, tmp_path), packed | model[1].state_dict(prefix="1."))
    assert "Save the state_dict" in checkpoint.problems[-1]


def test_training_checkpoint_with_configs(tmp_path):
    state = Net().state_dict()
    saved = {
        "state_dict": state,
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
        "meta": {"epoch": 5},
        "hyper_parameters": OmegaConf.create({"lr": 0.1, "sizes": [1, 2]}),
        "args": argparse.Namespace(out=tmp_path, best=np.float64(0.5)),
    }
    checkpoint = assert_holds(save(saved, tmp_path), state)
    assert checkpoint.meta["hyper_parameters"] == {"lr": 0.1, "sizes": [1, 2]}
    assert (checkpoint.meta["args"], checkpoint.meta["epoch"]) == ({"out": str(tmp_path), "best": 0.5}, 5)
    assert list(checkpoint.groups["optimizer_states"]) == ["0.state.0.exp_avg"]


def test_saved_on_cuda_recompressed_and_unpacked(tmp_path):
    on_cuda = rewrite(
        save(views(), tmp_path),
        lambda name, data: data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"),
        zipfile.ZIP_DEFLATED,
    )
    assert_holds(on_cuda, views())
    with zipfile.ZipFile(on_cuda) as archive:
        assert b"cuda:1" in archive.read("m/data.pkl")
        archive.extractall(tmp_path / "unpacked")
    assert_holds(tmp_path / "unpacked", views())


def test_big_endian(tmp_path):
    def swap(name, data):
        return np.frombuffer(data, "u4").byteswap().tobytes() if "/data/" in name else data.replace(b"little", b"big")

    path = rewrite(save(views(), tmp_path), swap)
    assert_holds(path, torch.load(path))


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_under_plain_pickle(tmp_path, protocol):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(views(), protocol))
    assert not assert_holds(tmp_path / "m.pkl", views()).problems


def test_the_first_tar_format(tmp_path):
    (tmp_path / "m.pth").write_bytes(tar_checkpoint())
    assert not assert_holds(tmp_path / "m.pth", torch.load(tmp_path / "m.pth", weights_only=False)).problems


@pytest.mark.parametrize("member", ["pickle", "tensors", "storages"])
def test_a_tar_that_lacks_a_member(tmp_path, member):
    # Reversed, the name keeps its header's checksum.
    (tmp_path / "m.pth").write_bytes(tar_checkpoint().replace(f"{member}\0".encode(), f"{member[::-1]}\0".encode()))
    with pytest.raises(cw.CheckpointError, match=f"lacks '{member}'"):
        cw.Checkpoint(tmp_path / "m.pth")


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_gives_its_state_dict(tmp_path, traced):
    model = torch.jit.trace(Net(), torch.ones(1, 4)) if traced else torch.jit.script(Net())
    model.save(tmp_path / "m.pt")
    checkpoint = assert_holds(tmp_path / "m.pt", torch.jit.load(tmp_path / "m.pt").state_dict())
    assert (checkpoint.problems, checkpoint.files["format"][0]) == ([], "torchscript")
    if not traced:
        assert_holds(checkpoint.groups["attributes"], {"table": model.table})


def test_frozen_torchscript_opens_on_its_constants(tmp_path):
    model = torch.nn.Linear(3, 2, bias=False).eval()
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "m.pt")
    assert assert_holds(tmp_path / "m.pt", {"c0": model.weight}).group == "constants"


def test_offsets_and_strides_outside_the_storage_are_refused(tmp_path):
    view = b"K\0K\6\x85q\x08K\1\x85"  # offset 0, shape (6,), stride (1,)
    for bad in (b"K\1" + view[2:], view[:-2] + b"\2\x85", view[:-3] + b"J\xff\xff\xff\xff\x85"):
        path = rewrite(save({"w": torch.ones(6)}, tmp_path), lambda name, data, bad=bad: data.replace(view, bad))
        with pytest.raises(cw.CheckpointError, match="outside its storage"):
            cw.Checkpoint(path)
