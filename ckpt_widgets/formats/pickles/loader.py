"""One file's pickles, read into `Contents`."""

from collections.abc import Mapping
from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.grouping import contents_of
from ckpt_widgets.formats.inert import Inert
from ckpt_widgets.formats.pickles import arrays, plain, tensors
from ckpt_widgets.formats.pickles.machine import Builder, PickleMachine


class PickleLoader:
    """A machine that knows the standard library, numpy and torch. `extra` adds a format's own stand-ins."""

    def __init__(self, blob: Blob, persistent: Builder | None = None, extra: Mapping[str, Builder] = {}) -> None:
        self._builders: dict[str, Builder] = {
            **plain.BUILDERS,
            **arrays.BUILDERS,
            **tensors.TensorBuilders().builders,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
            "torch._tensor._rebuild_from_type": self._subclass,
            "torch._utils._rebuild_device_tensor_from_numpy": lambda array, *_: array,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
            **extra,
        }
        self.machine = PickleMachine(blob, self._builders, persistent)
        self._arrays = arrays.PickledArrays(blob.name)
        self._wrappers: set[str] = set()

    def load(self) -> Any:
        return self.machine.load()

    def recognize(self, node: Any) -> TensorRecord | None:
        return node.as_record() if isinstance(node, tensors.Storage) else self._arrays.recognize(node)

    def contents(self, root: Any, name: str) -> Contents:
        contents = contents_of(root, name, self.recognize)
        contents.problems += self.problems(name)
        # Export keeps metadata in an attribute, where a strict `load_state_dict` does not trip over it.
        owner, attributes = self.machine.last_dict_state
        if owner is root and isinstance(attributes, dict) and isinstance(attributes.get("metadata"), dict):
            contents.meta |= contents_of(attributes["metadata"], name, self.recognize).meta
        return contents

    def problems(self, name: str) -> list[str]:
        found = plain.describe_unusual(name, self.machine.globals, [*self._builders, *tensors.USUAL_GLOBALS])
        if self._wrappers:
            found.append(
                f"{name} holds tensors of type {listed(sorted(self._wrappers))}, which wrap others. The inner tensors "
                "are listed as stored: they may be one rank's pieces, or quantized parts, not whole weights."
            )
        return found

    def _subclass(self, rebuild: Any, subclass: Any, args: Any, state: Any) -> Any:
        tensor = self.machine.call(rebuild, args)
        if not isinstance(tensor, Inert) or tensor.class_name.startswith("numpy."):
            return tensor
        wrapper = Inert(subclass, (), state)
        self._wrappers.add(wrapper.class_name)
        return wrapper
