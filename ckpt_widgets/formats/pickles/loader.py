"""One file's pickles, read into `Contents`."""

from collections.abc import Iterable, Mapping
from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Contents, Piece
from ckpt_widgets.formats.grouping import contents_of
from ckpt_widgets.formats.inert import Global, Inert
from ckpt_widgets.formats.pickles import arrays, dtensors, plain, tensors
from ckpt_widgets.formats.pickles.machine import Builder, PickleMachine
from ckpt_widgets.formats.pickles.strays import add_strays

# Before torch 0.4, these were pickled as objects around their tensor.
_OLD_WRAPPERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_WRAP = "torch._utils._rebuild_wrapper_subclass"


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
            "torch._utils._rebuild_parameter_with_state": self._parameter,
            **extra,
        }
        self.machine = PickleMachine(blob, self._builders, persistent)
        self._arrays = arrays.PickledArrays(blob)
        self._wrappers: set[str] = set()
        self._pieces: dict[TensorRecord, Piece] = {}
        self._inner_globals: dict[str, Global] = {}

    def load(self) -> Any:
        return self.machine.load()

    def load_part(self, blob: Blob) -> Any:
        """Another pickle of the same checkpoint."""
        inner = PickleLoader(blob)
        root = inner.load()
        self.absorb(inner)
        return root

    def absorb(self, inner: "PickleLoader") -> None:
        """Take on the cost and the problems of a pickle that lies inside the same checkpoint."""
        self.machine.spend(inner.machine.steps)
        self._inner_globals |= inner.machine.globals
        self._wrappers |= inner._wrappers
        self.machine.has_objects |= inner.machine.has_objects

    def recognize(self, node: Any) -> TensorRecord | None:
        if isinstance(node, Inert) and node.class_name in _OLD_WRAPPERS:
            # The tensor comes first in the state, or else in the arguments.
            firsts = [parts[0] for parts in (node.state, node.args) if isinstance(parts, tuple) and parts]
            return next((first for first in firsts if isinstance(first, TensorRecord)), None)
        return node.as_record() if isinstance(node, tensors.Storage) else self._arrays.recognize(node)

    def contents(self, root: Any, name: str, *, usual: Iterable[str] = ()) -> Contents:
        contents = contents_of(root, name, self.recognize)
        contents.problems += self.problems(name, usual=usual)
        contents.pieces = self._pieces
        if self.machine.has_objects or self.machine.attributes:
            add_strays(contents, [root, *self.machine.attributes], self.recognize)
        # Export keeps metadata in an attribute, where a strict `load_state_dict` does not trip over it.
        owner, attributes = self.machine.last_dict_state
        if owner is root and isinstance(attributes, dict) and isinstance(attributes.get("metadata"), dict):
            contents.meta |= contents_of(attributes["metadata"], name, self.recognize).meta
        return contents

    def problems(self, name: str, *, usual: Iterable[str] = ()) -> list[str]:
        """`usual` adds the globals that are ordinary in this format."""
        named = self.machine.globals | self._inner_globals
        if self._pieces:
            usual = [*usual, _WRAP, *(path for path, each in named.items() if dtensors.is_dtensor_class(each))]
        found = plain.describe_unusual(name, named, [*self._builders, *tensors.USUAL_GLOBALS, *usual])
        if any(path.startswith("torch.") and ".quantized." in path for path in named):
            found.append(
                f"{name} holds quantized layers saved whole. Their weights are listed as pickled: some keys differ "
                "from state_dict()'s, and the outputs' scales and zero points are left out. Save the state_dict."
            )
        if self._wrappers:
            found.append(
                f"{name} holds tensors of type {listed(sorted(self._wrappers))}, which wrap others. The inner tensors "
                "are listed as stored: they may be one rank's pieces, or quantized parts, not whole weights."
            )
        return found

    def _parameter(self, tensor: Any, _requires_grad: Any, _hooks: Any, state: Any) -> Any:
        self.machine.attributes.append(state)
        return tensor

    def _subclass(self, rebuild: Any, subclass: Any, args: Any, state: Any) -> Any:
        tensor = self.machine.call(rebuild, args)
        if not isinstance(tensor, Inert) or tensor.class_name.startswith("numpy."):
            self.machine.attributes.append(state)
            return tensor
        wrapper = Inert(subclass, (), state)
        if found := dtensors.piece_of(wrapper):
            local, piece = found
            self._pieces[local] = piece
            return local
        self._wrappers.add(wrapper.class_name)
        return wrapper
