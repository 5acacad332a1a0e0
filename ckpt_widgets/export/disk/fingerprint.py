"""Naming a shard by everything that decides its bytes, so that a resumed export never reuses a wrong one."""

import hashlib
import pickle
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks
from ckpt_widgets.core.version import __version__
from ckpt_widgets.formats.in_memory import StorageBlob
from ckpt_widgets.formats.remote.ranged import RemoteBlob
from ckpt_widgets.formats.writers.writer import Payload, Writer

# A pickle holds only the name of a function, and the user's code can change under the same name.
_STABLE_PACKAGES = {
    "ckpt_widgets",
    "builtins",
    "collections",
    "copyreg",
    "functools",
    "ml_dtypes",
    "numpy",
    "_operator",
}
_all_but_blob = attrgetter(*(name for name in TensorRecord.__struct_fields__ if name != "blob"))


class Fingerprints:
    def __init__(self) -> None:
        self._blobs: dict[Blob, str] = {}

    def of(self, writer: Writer, payload: Payload) -> str | None:
        """None where the bytes depend on something that cannot be compared, such as a hook."""
        try:
            # As plain tuples, which pickle without a call back into Python.
            tensors = [
                (key, record.blob and self._of_blob(record.blob), _all_but_blob(record))
                for key, record in payload.tensors.items()
            ]
            return self._digest((__version__, writer.name, payload.meta, payload.nest, payload.tree, tensors))
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
            return None

    def _digest(self, root: Any) -> str:
        digest, of_blob = hashlib.sha256(), self._of_blob

        class Pickler(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, Blob) and value is not root:
                    return str, (of_blob(value),)
                module = getattr(value, "__module__", None) or type(value).__module__
                if module.partition(".")[0] not in _STABLE_PACKAGES:
                    raise pickle.PicklingError(module)
                return NotImplemented

        pickler = Pickler(SimpleNamespace(write=digest.update), protocol=5)
        pickler.fast = True  # no memo, which would tell shared objects from equal ones
        pickler.dump(root)
        return digest.hexdigest()

    def _of_blob(self, blob: Blob) -> str:
        if blob not in self._blobs:
            self._blobs[blob] = self._describe(blob)
        return self._blobs[blob]

    def _describe(self, blob: Blob) -> str:
        if isinstance(blob, StorageBlob):
            return _hash_values(blob)
        if not isinstance(blob, RemoteBlob):
            return self._digest(blob)
        if not blob.is_versioned:
            raise pickle.PicklingError(f"nothing tells whether {blob.name} has changed")
        return self._digest((blob.name, blob.size, blob.stamp))


def _hash_values(blob: Blob) -> str:
    digest = hashlib.sha256()
    for block in iter_blocks(TensorRecord("uint8", (blob.size,), blob)):
        digest.update(block.data)
    return digest.hexdigest()
