"""Sharded export on other processes gives the bytes that a local one gives."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import ckpt_widgets as cw
from ckpt_widgets.core.record import computed_record
from ckpt_widgets.core.tasks import CancelledError
from ckpt_widgets.export import export_tensors
from ckpt_widgets.export.disk import jobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(
            **settings,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def records(source):
    plain = cw.Checkpoint(source).records
    return plain | {"turned": plain["layers.0.weight"].permute((1, 0)), "tied": plain["layers.1.weight"]}


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_dask_gives_the_same_bytes(tmp_path, client, records, files_in, format):
    options = {"max_shard_size": 800, "format": format, "metadata": {"tags": ["a", "a"]}}
    local = export_tensors(records, tmp_path / "local", **options)
    for _ in range(2):  # the second time, Dask must not answer from its memory of the first
        export_tensors(records, tmp_path / "dask", executor=client.get_executor(), overwrite=True, **options)
        assert files_in(tmp_path / "dask") == files_in(local.path)


def test_dask_runs_ops_and_hooks(tmp_path, client, source, files_in):
    rules = "layers.{0,1}.weight -> joined | concat 1 | transpose\nlayers.2.weight -> {a,b} | split 0 4 6 | scale 2"
    converter = cw.Converter(source, rules=rules, transfer_weight=lambda key, weight: weight + len(key))
    converter.export(tmp_path / "local", max_shard_size=400, dtype="bfloat16")
    converter.export(tmp_path / "dask", max_shard_size=400, dtype="bfloat16", executor=client.get_executor())
    assert files_in(tmp_path / "dask") == files_in(tmp_path / "local")


def test_a_dask_worker_killed_in_the_middle_of_a_shard(tmp_path, client, records, files_in):
    victim, here = tmp_path / "victim", os.getpid()

    def die_once():
        if os.getpid() != here and not victim.exists():
            victim.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return np.arange(4)

    records = records | {"fatal": computed_record(die_once, "int64", (4,))}
    export_tensors(records, tmp_path / "local", max_shard_size=900)
    export_tensors(records, tmp_path / "dask", max_shard_size=900, executor=client.get_executor())
    assert int(victim.read_text()) not in client.run(os.getpid).values()
    assert files_in(tmp_path / "dask") == files_in(tmp_path / "local")
    assert {path.name for path in tmp_path.iterdir()} == {"victim", "local", "dask"}


def test_a_process_pool_gives_the_same_bytes(tmp_path, records, files_in):
    export_tensors(records, tmp_path / "local", max_shard_size=800)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        export_tensors(records, tmp_path / "pool", max_shard_size=800, executor=pool)
    assert files_in(tmp_path / "pool") == files_in(tmp_path / "local")


def test_cancelling_stops_jobs_that_have_begun(tmp_path):
    begun, calls = threading.Event(), []

    def slow():
        begun.set()
        calls.append(time.sleep(0.05))
        return np.zeros(1)

    def cancel(done, total):
        if begun.is_set():
            raise CancelledError

    records = {f"t{number}": computed_record(slow, "float64", (1,)) for number in range(2000)}
    with ThreadPoolExecutor(1) as pool, pytest.raises(CancelledError):
        export_tensors(records, tmp_path / "out", max_shard_size=8000, executor=pool, progress=cancel)
    assert len(calls) < 1000
    assert list(tmp_path.iterdir()) == []


def test_large_computed_tensors_are_held_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "thread_count", lambda: 4)
    monkeypatch.setattr(jobs, "_MEMORY_PER_THREAD", 1)
    threads = set()

    def compute():
        threads.add(threading.current_thread())
        return np.zeros(100)

    records = {f"t{number}": computed_record(compute, "float64", (100,)) for number in range(4)}
    export_tensors(records, tmp_path / "small", max_shard_size=1)
    assert threading.current_thread() not in threads
    threads.clear()
    monkeypatch.setattr(jobs, "_MEMORY_FOR_THREADS", 2000)
    export_tensors(records, tmp_path / "large", max_shard_size=1)
    assert threads == {threading.current_thread()}
