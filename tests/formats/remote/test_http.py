import pickle
import time

import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.core.threads import Threads
from ckpt_widgets.formats.remote import ranged

KEY = "layers.2.weight"


@pytest.mark.parametrize("path", ["model.pt", "model", "model/", "model/model.safetensors.index.json"])
def test_opening_fetches_the_index_and_a_read_one_tensor(server, weights, path):
    checkpoint = cw.Checkpoint(f"{server.url}/{path}")
    assert list(checkpoint.frame.index) == list(weights) and checkpoint.problems == []
    assert sum(server.sent) < 10_000
    server.sent.clear()
    assert torch.equal(pickle.loads(pickle.dumps(checkpoint))[KEY], weights[KEY])
    assert 0 <= sum(server.sent) - weights[KEY].nbytes < 100


def test_a_listed_folder_opens_without_an_index(server, weights, tmp_path):
    server.lists_folders = True
    (tmp_path / "model/model.safetensors.index.json").unlink()
    checkpoint = cw.Checkpoint(f"{server.url}/model")
    assert list(checkpoint) == list(weights) and checkpoint.meta["config"] == {"hidden_size": 256}


def test_shard_headers_are_fetched_together(server, weights):
    server.delay = 0.2
    cw.Checkpoint(f"{server.url}/model/model.safetensors.index.json")
    assert server.most_in_flight > 1


def test_passing_faults_are_retried(server, weights):
    server.faults.extend(["drop", 503, None, "drop"])
    checkpoint = cw.Checkpoint(f"{server.url}/model.pt")
    server.faults.extend([None, "drop", 429, "drop"])
    assert torch.equal(checkpoint[KEY], weights[KEY]) and not server.faults


def test_a_lasting_fault_is_an_error(server, weights):
    server.faults.extend([500] * 9)
    with pytest.raises(cw.CheckpointError, match=r"model\.pt could not be fetched in 5 tries.*500"):
        cw.Checkpoint(f"{server.url}/model.pt")


def test_a_server_without_ranges_is_named(server, weights):
    server.ignores_ranges = True
    with pytest.raises(cw.CheckpointError, match=r"model\.pt ignores range requests"):
        cw.Checkpoint(f"{server.url}/model.pt")


def test_absent_denied_and_empty_files_differ(server, tmp_path):
    server.replies["/private.pt"] = 403, {}, ""
    (tmp_path / "empty.pt").touch()
    for name, cause in {"absent.pt": "was not found", "private.pt": "denies access", "empty.pt": "is empty"}.items():
        with pytest.raises(cw.CheckpointError, match=cause):
            cw.Checkpoint(f"{server.url}/{name}")


def test_a_file_replaced_on_the_server_gives_no_wrong_values(server, weights, tmp_path):
    checkpoint = cw.Checkpoint(f"{server.url}/model.pt")
    torch.save({key: -tensor for key, tensor in weights.items()}, tmp_path / "model.pt")
    with pytest.raises(cw.CheckpointError, match="has changed"):
        checkpoint[KEY]


def test_a_signed_url_is_not_shown(server, weights):
    checkpoint = cw.Checkpoint(f"{server.url}/model.pt?signature=hidden".replace("//", "//user:hidden@"))
    assert "hidden" not in repr(checkpoint) + checkpoint.frame.to_string() + checkpoint.files.to_string()


def test_a_redirect_is_followed_once_until_its_target_expires(server, weights):
    server.replies["/resolve/model.pt"] = 302, {"Location": "/model.pt"}, ""
    checkpoint = cw.Checkpoint(f"{server.url}/resolve/model.pt")
    dict(checkpoint)
    assert [path for path, _ in server.requests].count("/resolve/model.pt") == 1
    server.faults.append(403)
    assert torch.equal(checkpoint[KEY], weights[KEY])
    assert [path for path, _ in server.requests].count("/resolve/model.pt") == 2


@pytest.mark.parametrize(
    ("headers", "waits"), [({"Retry-After": 9}, 9), ({"RateLimit": '"resolvers";r=0;t=40'}, 40), ({}, 0)]
)
def test_a_wait_that_the_server_asks_for_is_kept(server, monkeypatch, headers, waits):
    waited, wait_for = [], ranged._wait_for
    monkeypatch.setattr(ranged, "_wait_for", lambda *args: wait_for(*args) if args[2] > 1e9 else waited.append(args[2]))
    server.replies["/model.pt"] = 429, headers, ""
    with pytest.raises(cw.CheckpointError, match="5 tries"):
        cw.Checkpoint(f"{server.url}/model.pt")
    assert waited == [waits] * 4


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [(429, {"Retry-After": 86400}, "a wait of 86,400 s"), (302, {"Location": "http://[bad"}, "cannot be fetched")],
)
def test_an_answer_that_cannot_be_followed_is_refused_at_once(server, status, headers, words):
    server.replies["/model.pt"] = status, headers, ""
    with pytest.raises(cw.CheckpointError, match=words):
        cw.Checkpoint(f"{server.url}/model.pt")


def test_leaving_a_pool_ends_a_read_that_is_stalled(server, weights):
    checkpoint = cw.Checkpoint(f"{server.url}/model.pt")
    server.delay = 600
    with pytest.raises(KeyboardInterrupt), Threads(1) as pool:
        reading = pool.submit(checkpoint.get, KEY)
        while not server.in_flight:
            time.sleep(0.01)
        raise KeyboardInterrupt
    assert "was stopped" in str(reading.exception())
