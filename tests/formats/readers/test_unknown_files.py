import gzip

import pytest

import ckpt_widgets as cw


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.pt", b"", "is empty"),
        ("m.pt", bytes(300), "zeros only"),
        ("m.pt", b"<!doctype html>", "web page"),
        ("m.pt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.pt", gzip.compress(b"weights", mtime=0), "gzip archive"),
        ("m.pt", b"PK\3\4" + bytes(99), "cut short"),
        ("m.pt", b"Entry not found, sorry", "starts with b'Entry not found"),
        ("m.index.json", b"// shards\n{}", "not valid JSON"),
        ("m.pdiparams", bytes(20) + b"\1", "paddle.jit.load"),
        ("m.ckpt.data-00000-of-00001", b"\1" * 20, "TensorFlow"),
    ],
)
def test_the_refusal_says_what_the_file_is(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(cw.CheckpointError, match=words):
        cw.Checkpoint(tmp_path / name)
