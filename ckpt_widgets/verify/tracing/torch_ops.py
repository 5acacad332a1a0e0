"""Recording a torch pass from the dispatcher, which sees every operator whoever calls it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckpt_widgets.core import dtypes
from ckpt_widgets.verify.tracing.eager import EagerRecorder, channel_shape
from ckpt_widgets.verify.tracing.tape import Attention, Convolution, Kind, Node, Tape

_MOVES = """view _unsafe_view reshape _reshape_alias t transpose permute expand squeeze unsqueeze slice select narrow
split split_with_sizes unsafe_split unbind cat stack clone _to_copy detach alias as_strided flip roll repeat unfold
constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d pixel_shuffle pixel_unshuffle
channel_shuffle copy lift_fresh diagonal im2col"""
_KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    **dict.fromkeys(("embedding", "index", "index_select", "gather"), Kind.LOOKUP),
    **dict.fromkeys(("sqrt", "rsqrt"), Kind.ROOT),
    **dict.fromkeys(("_softmax", "_safe_softmax", "exp"), Kind.SOFTMAX),
    **dict.fromkeys(("_local_scalar_dense", "nonzero", "_unique2", "histc", "bincount", "topk"), Kind.DECISION),
    "neg": Kind.NEGATE,
    "view_as_complex": Kind.COMPLEX,
}
_ARITHMETIC = {"add": Kind.ADD, "sub": Kind.SUBTRACT, "mul": Kind.MULTIPLY, "div": Kind.DIVIDE}
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")


class _Operator(NamedTuple):
    name: str  # without the underscore of an in-place form
    writes: bool  # into its first argument
    reshapes: bool  # its first argument, in place
    arguments: tuple[str, ...]


class _Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    storage_offset: int


class _Bound(NamedTuple):
    value: int
    writes_seen: int


def record_torch(
    call: Callable[[], Mapping[str, Any]], weights: Mapping[str, Any], inputs: list[Any], scope: list[str]
) -> Tape:
    """`scope` ends with the name of the layer that is running. It picks among the keys of a tied weight."""
    recorder = _Recorder(weights, scope)
    for tensor in inputs:
        recorder.bind(tensor, recorder.tape.add(tensor.clone(), is_input=True))
    with _Mode(recorder):
        outputs = call()
    recorder.tape.outputs = {path: recorder.value_of(tensor) for path, tensor in outputs.items()}
    return recorder.tape


@contextmanager
def unfused_recurrence() -> Iterator[None]:
    """The fused recurrent kernels would hide the gates. Without them, convolutions are slower."""
    was_enabled = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = was_enabled


class _Mode(TorchDispatchMode):
    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard against torch.compile imports it, which takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return self._recorder.dispatch(function, arguments, keywords or {})


class _Recorder(EagerRecorder):
    """A tensor is known by the memory that it views. All are kept alive, so no address is used twice."""

    def __init__(self, weights: Mapping[str, Any], scope: list[str]) -> None:
        super().__init__(Tape(_to_array, _to_tensor))
        self._scope = scope
        self._keys: dict[Hashable, list[str]] = defaultdict(list)
        for key, tensor in weights.items():
            if self.is_tensor(tensor) and tensor.numel():
                self._keys[_place(tensor)].append(key)
        self._weights: dict[str, int] = {}
        self._bound: dict[Hashable, _Bound] = {}
        self._alive: list[Any] = []
        self._sharing: dict[int, list[int]] = defaultdict(list)  # the values that view each storage
        self._writes: dict[int, list[tuple[int, _Layout]]] = defaultdict(list)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.layout == torch.strided

    def bind(self, tensor: Any, value: int) -> int:
        place = _place(tensor)
        self._bound[place] = _Bound(value, len(self._writes.get(place[0], ())))
        self._sharing[place[0]].append(value)
        self._alive.append(tensor)
        return value

    def value_of(self, tensor: Any) -> int:
        place = _place(tensor)
        if keys := self._keys.get(place):
            key = next((key for key in keys if key.startswith(f"{self._scope[-1]}.")), keys[0])
            if key not in self._weights:
                self._weights[key] = self.tape.add(tensor.detach(), key=key)
            return self._weights[key]
        if (bound := self._bound.get(place)) is None:
            return self.bind(tensor, self.tape.add(tensor.detach()))
        if writes := self._writes.get(place[0], [])[bound.writes_seen :]:
            return self._after_writes(tensor, bound.value, writes)
        return bound.value

    def keep(self, node: Node, results: list[Any]) -> None:
        if results and node.kind is Kind.MOVE and len(node.inputs) == 1:
            # The same view of the same value is the same value, so each step of a loop sees one transposed weight.
            known = [self._bound.get(_place(result)) for result in results]
            earlier = [self.tape.producers.get(bound.value) if bound else None for bound in known]
            if all(each and each.inputs == node.inputs for each in earlier):
                return
        for result, value in zip(results, self.tape.append(node, [each.detach() for each in results]), strict=True):
            self.bind(result, value)

    def dispatch(self, function: Any, arguments: Any, keywords: Any) -> Any:
        operator = _describe(function)
        if operator.reshapes:
            self._operate(operator, partial(_on_copy, function, torch.Tensor.detach), arguments, keywords)
            return function(*arguments, **keywords)
        written = keywords.get("out", arguments[0] if operator.writes else None)
        if not self.is_tensor(written):
            return self._operate(operator, function, arguments, keywords)
        if "out" in keywords:
            keywords = {word: each for word, each in keywords.items() if word != "out"}
            result = self._operate(operator, function.overloadpacket, arguments, keywords)
            written.resize_(result.shape)
        else:
            result = self._operate(operator, partial(_on_copy, function, torch.clone), arguments, keywords)
        return self._write(written, result)

    def _operate(self, operator: _Operator, function: Any, arguments: Any, keywords: Any) -> Any:
        name, given = operator.name, dict(zip(operator.arguments, arguments, strict=False)) | keywords
        if name in _ARITHMETIC and len(given) == 2:
            return self.record(_ARITHMETIC[name], name, function, *arguments)
        if name in ("mm", "bmm", "mv"):
            return self.matmul(*arguments)
        if name in ("addmm", "baddbmm") and given.get("beta", 1) in (0, 1):
            product = self.matmul(*arguments[1:3])
            if given.get("alpha", 1) != 1:
                product = self.arithmetic(Kind.MULTIPLY, product, given["alpha"])
            return self.arithmetic(Kind.ADD, product, arguments[0]) if given.get("beta", 1) else product
        if name in _GROUPED_PRODUCTS and len(arguments) == 3 and (arguments[0].ndim, arguments[1].ndim) == (2, 3):
            return self._by_expert(*arguments)
        if name == "addcmul" and given.get("value", 1) == 1:
            return self.arithmetic(Kind.ADD, arguments[0], self.arithmetic(Kind.MULTIPLY, *arguments[1:]))
        if name == "convolution":
            return self._convolve(function, *arguments)
        if name in (*_BATCH_NORMS, "native_layer_norm", "native_group_norm", "_fused_rms_norm"):
            return self._normalize(name, function, given)
        if name.startswith("_scaled_dot_product"):
            settings = Attention(given.get("scale") or arguments[0].shape[-1] ** -0.5, given.get("is_causal", False))
            return self.record_call(Kind.ATTENTION, "attention", function, arguments, keywords, settings)
        if name in ("view", "_unsafe_view") and isinstance(arguments[1], list):
            if arguments[0].is_contiguous() or name == "view":  # on other values the strides may allow no view
                function = torch.reshape
        elif name == "view_as_complex":
            function = _as_complex
        elif name == "pow" and isinstance(arguments[1], float) and abs(arguments[1]) == 0.5:
            name = "sqrt"
        return self.record_call(_KINDS.get(name, Kind.OTHER), name, function, arguments, keywords)

    def _by_expert(self, rows: Any, stack: Any, ends: Any) -> Any:
        """The rows are sorted by expert, and each expert's go through its own matrix."""
        products, edges = [], [0, *self.record(Kind.DECISION, "offsets", torch.clone, ends).tolist()[:-1], len(rows)]
        for expert, span in enumerate(pairwise(edges)):
            own = self.record(Kind.MOVE, "slice", itemgetter(slice(*span)), rows)
            products.append(self.matmul(own, self.record(Kind.MOVE, "select", itemgetter(expert), stack)))
        return self.record(Kind.MOVE, "cat", lambda *parts: torch.cat(parts), *products)

    def _convolve(self, function: Any, tensor: Any, kernel: Any, bias: Any, *options: Any) -> Any:
        stride, _, dilation, is_transposed, _, groups = options
        axes, space = tuple(range(tensor.ndim)), tensor.ndim - 2
        kernel_axes = (1, 0, *axes[2:]) if is_transposed else axes
        stride, dilation = (tuple(sizes * space)[:space] for sizes in (stride, dilation))
        settings = Convolution(axes, kernel_axes, axes, stride, dilation, groups, is_transposed)
        result = self.record_call(Kind.CONVOLUTION, "conv", function, (tensor, kernel, None, *options), {}, settings)
        return self.affine(result, None, bias, channel_shape(result))

    def _normalize(self, name: str, function: Any, given: dict[str, Any]) -> Any:
        tensor, gain, bias = given["input"], given.get("weight"), given.get("bias")
        bare = given | {word: None for word in ("weight", "bias") if word in given}
        if name in _BATCH_NORMS and not given.get("training"):
            mean, variance, shape = given["running_mean"], given["running_var"], channel_shape(tensor)
            result = self.standardize(tensor, mean, variance, given["eps"], shape)
            statistics = [tensor.new_empty(0), tensor.new_empty(0)]
        else:
            shape = given.get("normalized_shape") or channel_shape(tensor)
            call = partial(_on_copy, function, torch.Tensor.contiguous)
            arguments = list(bare.values())
            result, *statistics = self.record_call(Kind.NORMALIZE, name, call, arguments, {}, given.get("eps"))
        result = self.affine(result, gain, bias, shape)
        if result.dtype != tensor.dtype:
            result = self.record(Kind.MOVE, "cast", lambda each: each.to(tensor.dtype), result)
        return (result, *statistics)

    def _write(self, tensor: Any, result: Any) -> Any:
        """Do in place what was recorded on a copy. The values on the tape keep what they held."""
        storage, value = _place(tensor)[0], self.value_of(result)
        for each in self._sharing.pop(storage, ()):
            self.tape.values[each] = self.tape.values[each].clone()
        tensor.copy_(result)
        self._writes[storage].append((value, _layout(tensor)))
        self.bind(tensor, value)
        return tensor

    def _after_writes(self, tensor: Any, value: int, writes: list[tuple[int, _Layout]]) -> int:
        """The value of a tensor whose memory was written to through other views."""
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        places = torch.arange(count, device=tensor.device)
        own, is_own = places.as_strided(*_layout(tensor)), torch.zeros_like(places, dtype=torch.bool)
        is_own[own] = True
        hits = [(each, places.as_strided(*layout)) for each, layout in writes]
        if hits := [(each, hit) for each, hit in hits if is_own[hit].any()]:
            run = partial(_overlaid, count, [own, *(hit for _, hit in hits)])
            node = Node(Kind.MOVE, "write", [value, *(each for each, _ in hits)], [], run)
            (value,) = self.tape.append(node, [tensor.detach()])
        return self.bind(tensor, value)


@cache
def _describe(function: Any) -> _Operator:
    arguments = function._schema.arguments
    writes = bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)
    name, reshapes = function.overloadpacket.__name__, torch.Tag.inplace_view in function.tags
    return _Operator(name.removesuffix("_"), writes, reshapes, tuple(argument.name for argument in arguments))


def _on_copy(function: Any, copy: Callable[[Any], Any], first: Any, *arguments: Any, **keywords: Any) -> Any:
    return function(copy(first), *arguments, **keywords)


def _as_complex(pairs: Any) -> Any:
    return torch.view_as_complex(pairs.contiguous())


def _overlaid(count: int, places: list[Any], *tensors: Any) -> list[Any]:
    storage = tensors[0].new_zeros(count)
    for place, tensor in zip(places, tensors, strict=True):
        storage[place] = tensor.to(storage.dtype)
    return [storage[places[0]]]


def _layout(tensor: Any) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.storage_offset())


def _place(tensor: Any) -> tuple[int, Hashable]:
    return tensor.untyped_storage()._cdata, (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


def _to_array(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _to_tensor(array: np.ndarray, like: Any, casts: bool) -> Any:
    is_viewable = array.flags.writeable and min(array.strides, default=0) >= 0
    tensor = torch.from_numpy(array) if is_viewable else dtypes.to_torch(array)
    return tensor.to(getattr(like, "device", None), like.dtype if casts else None)
