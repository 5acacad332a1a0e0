"""Scans and diffs on executors of other processes."""

import os
import pickle
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.analysis.findings import findings
from ckpt_widgets.core.scanning import batches


class Recording(ThreadPoolExecutor):
    """Notes how many bytes each task and each result would put on the wire."""

    def __init__(self):
        super().__init__(1)
        self.sent, self.returned = [], []

    def submit(self, work, task):
        message = pickle.dumps((work, task))
        self.sent.append(len(message))
        return super().submit(self._run, *pickle.loads(message))

    def _run(self, work, task):
        result = work(task)
        self.returned.append(len(pickle.dumps(result)))
        return result


class Killing(Executor):
    """Has the worker that first takes the fourth task die in the middle of it."""

    def __init__(self, inner, marker):
        self.inner, self.marker, self.count = inner, marker, 0

    def submit(self, work, task):
        def die_once(task, marker):
            if not marker.exists():
                marker.touch()
                os._exit(1)
            return work(task)

        self.count += 1
        return self.inner.submit(die_once, task, self.marker) if self.count == 4 else self.inner.submit(work, task)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "TASK_BYTES", 2**19)
    torch.manual_seed(0)
    before = {f"layers.{n}.weight": torch.randn(600, 500) for n in range(3)}
    before |= {f"layers.{n}.bias": torch.randn(50, dtype=torch.float64) for n in range(40)}
    before["copy.weight"] = before["layers.1.weight"].clone()
    after = {key: (value + 0.01 * torch.randn_like(value)).bfloat16() for key, value in before.items()}
    after["layers.0.weight"][3, 4] = torch.nan
    after["layers.1.weight"] = before["layers.1.weight"].T.contiguous().T
    save_file(before, tmp_path / "a.safetensors")
    torch.save(after, tmp_path / "b.pt")
    return cw.Checkpoint(tmp_path / "a.safetensors"), cw.Checkpoint(tmp_path / "b.pt")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster, Client(cluster) as made:
        yield made


def assert_identical(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_exact=True)


@pytest.mark.slow
def test_a_cluster_gives_identical_results(files, client):
    a, b = files
    executor = client.get_executor()
    assert_identical(b.stats(executor=executor), b.stats())
    assert_identical(cw.diff(a, b, executor=executor), cw.diff(a, b))
    assert_identical(findings(a, executor=executor), findings(a))
    live = cw.Checkpoint({"w": torch.randn(300, 300).bfloat16().T, "n": np.arange(5)})
    assert_identical(live.stats(executor=executor), live.stats())


@pytest.mark.slow
@pytest.mark.parametrize("work", [lambda a, b, **options: a.stats(**options), cw.diff], ids=["stats", "diff"])
def test_a_worker_may_die_midway(files, client, tmp_path, work):
    client.wait_for_workers(2)
    assert_identical(work(*files, executor=Killing(client.get_executor(), tmp_path / "died")), work(*files))
    assert (tmp_path / "died").exists()


def test_a_workers_error_arrives_whole(files, client, tmp_path):
    (tmp_path / "a.safetensors").write_bytes(b"overwritten")
    with pytest.raises(cw.CheckpointError, match=r"a\.safetensors has changed"):
        files[0].stats(executor=client.get_executor())


def test_no_values_travel(files):
    with Recording() as executor:
        cw.diff(*files, executor=executor)
        files[0].stats(executor=executor)
    assert len(executor.sent) > 10
    assert max(executor.sent + executor.returned) < 5000


def test_tiny_tensors_share_tasks(tmp_path):
    save_file({f"e.{n}.w": torch.full((2, 2), float(n)) for n in range(10_000)}, tmp_path / "m.safetensors")
    with Recording() as executor:
        stats = cw.Checkpoint(tmp_path / "m.safetensors").stats(executor=executor)
    assert len(executor.sent) < 10
    assert stats["mean"].tolist() == [int(key.split(".")[1]) for key in stats.index]


def test_a_compressed_tensor_is_inflated_by_one_task(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "TASK_BYTES", 2**17)
    np.savez_compressed(tmp_path / "m.npz", w=np.full(2**18, 2, np.float32))
    with Recording() as executor:
        assert cw.Checkpoint(tmp_path / "m.npz").stats(executor=executor).loc["w", "norm"] == 1024
    assert len(executor.sent) == 1
