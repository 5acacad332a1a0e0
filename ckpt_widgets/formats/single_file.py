"""Indexing one file, and saying what a file is when it is no checkpoint."""

import re
from collections.abc import Sequence

from ckpt_widgets.core import limits
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.contents import Contents, FileEntry
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.tar_folder import is_tar
from ckpt_widgets.formats.table import FILE_FORMATS, Format

_PACKED = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"7z\xbc\xaf": "7z",
    b"Rar!": "rar",
    b"PK": "zip",
}
_UNSUPPORTED = {
    r"\.(pdiparams|pdmodel)$": (
        "is part of a Paddle inference model, whose weights are stored without names. "
        "Load it with paddle.jit.load, and paddle.save its state_dict."
    ),
    r"\.data-\d+-of-\d+$|(ckpt.*|variables)\.index$|\.pb$|\.tflite$": (
        "is in one of TensorFlow's own formats, which do not open. Save the weights as .weights.h5 or .npz."
    ),
}


class NotACheckpointError(CheckpointError):
    """No format knows the file. In a folder, that is a fault only where the name promises weights."""


class TarArchiveError(NotACheckpointError):
    """The file is a plain tar, which opens as a folder does."""


def index_file(file: Probe, formats: Sequence[Format] = FILE_FORMATS) -> Contents:
    known = next((candidate for candidate in formats if file.head and candidate.sniff(file)), None)
    if known is None and is_tar(file.blob):
        raise TarArchiveError(f"{file.name} is a tar archive. Open it by itself, or unpack it.")
    if known is None:
        raise NotACheckpointError(f"{file.name} {_diagnose(file.head, file.location.name.lower())}")
    contents = known.index(file)
    limits.check_limit(file.name, "keys", sum(map(len, contents.groups.values())), limits.MAX_KEYS)
    contents.nestings = {file.location.name: contents.nesting} if contents.nesting else {}
    # A format lists the further files that it draws on, such as ONNX's external data.
    contents.name, contents.stamps = file.name, [file.blob.stamp, *contents.stamps]
    contents.files = [entry for entry in contents.files if entry.file != file.location.name]
    contents.files.insert(0, FileEntry(file.location.name, known.name, file.blob.size, len(contents.weights)))
    return contents


def _diagnose(head: bytes, name: str) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty (0 bytes): its download or save did not finish. Download or save it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository, or download the file."
    if text.startswith(b"<"):
        return (
            "is a web page (HTML or XML), not a checkpoint: the server sent an error or a sign-in page. "
            "Download it again from the direct link, signed in if need be."
        )
    if packer := next((name for magic, name in _PACKED.items() if head.startswith(magic)), None):
        return f"is a {packer} archive, not a checkpoint itself. Unpack it, and open what is inside."
    if name.endswith(".json"):
        return f"is not valid JSON: it starts with {head[:20]!r}, not with a brace. Mend it, or download it again."
    if known := next((advice for ending, advice in _UNSUPPORTED.items() if re.search(ending, name)), None):
        return known
    if len(head) < 16 and not head.decode("latin-1").strip().isprintable():
        return f"is cut short: it has only {len(head)} bytes. Download or save it again."
    if not head.strip(b"\0"):
        return "starts with zeros only: its download or save is incomplete. Download or save it again."
    formats = ", ".join(dict.fromkeys(known.name for known in FILE_FORMATS))
    return f"is in no format that opens ({formats}); it starts with {head[:40]!r}. Check that it is the right file."
