"""Recording a Paddle pass. Paddle has no dispatch hook, so its compiled entry points are wrapped for the while."""

import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import paddle

from ckpt_widgets.verify.tracing.eager import EagerRecorder, channel_shape
from ckpt_widgets.verify.tracing.tape import Convolution, Kind, Node, Tape

_ARITHMETIC = {
    **dict.fromkeys(("add", "__add__", "__radd__"), Kind.ADD),
    **dict.fromkeys(("multiply", "__mul__", "__rmul__"), Kind.MULTIPLY),
    **dict.fromkeys(("subtract", "__sub__"), Kind.SUBTRACT),
    **dict.fromkeys(("divide", "__truediv__"), Kind.DIVIDE),
}
_METHODS = """__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __floordiv__ __pow__ __rpow__
__mod__ __matmul__ __gt__ __ge__ __lt__ __le__ __eq__ __ne__ _getitem_dygraph _setitem_dygraph clone
detach contiguous _use_gpudnn"""
_MOVES = """reshape transpose flatten squeeze unsqueeze expand expand_as tile slice strided_slice split split_with_num
concat stack unstack unbind flip roll cast assign pad pad3d unfold pixel_shuffle pixel_unshuffle channel_shuffle
repeat_interleave view_shape _getitem_dygraph _setitem_dygraph clone detach contiguous _use_gpudnn"""
_KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    **dict.fromkeys(("embedding", "gather", "index_select"), Kind.LOOKUP),
    "sqrt": Kind.ROOT,
    "rsqrt": Kind.ROOT,
    "softmax": Kind.SOFTMAX,
    "as_complex": Kind.COMPLEX,
}
_CONVOLUTIONS = ("conv2d", "conv3d", "conv2d_transpose", "conv3d_transpose", "conv2d_bias", "conv3d_bias")
_CALLERS = ("paddle.tensor", "paddle.nn", "paddle.linalg")
_ONE_AT_A_TIME = threading.Lock()


def record_paddle(call: Callable[[], Mapping[str, Any]], weights: Mapping[str, Any], inputs: list[Any]) -> Tape:
    recorder = _Recorder(weights)
    for tensor in inputs:
        recorder.bind(tensor, recorder.tape.add(tensor.clone(), is_input=True))
    with _ONE_AT_A_TIME, ExitStack() as undo:
        for owner, attribute, name in _entry_points():
            function = getattr(owner, attribute)
            undo.callback(setattr, owner, attribute, function)
            setattr(owner, attribute, recorder.wrapped(name, function))
        outputs = call()
    recorder.tape.outputs = {path: recorder.value_of(tensor) for path, tensor in outputs.items()}
    return recorder.tape


def _entry_points() -> list[tuple[Any, str, str]]:
    """Each place that holds an operator, and the operator's name. Paddle's modules import some by name."""
    names = {id(each): name for name, each in vars(paddle._C_ops).items() if isinstance(each, BuiltinFunctionType)}
    modules = [paddle, *(each for name, each in list(sys.modules.items()) if name.startswith(_CALLERS) and each)]
    aliases = [(each, word, names[id(f)]) for each in modules for word, f in vars(each).items() if id(f) in names]
    own = [(paddle._C_ops, name, name) for name, each in vars(paddle._C_ops).items() if id(each) in names]
    return [*own, *aliases, *((paddle.Tensor, name, name) for name in _METHODS.split())]


class _Recorder(EagerRecorder):
    def __init__(self, weights: Mapping[str, Any]) -> None:
        super().__init__(Tape(_to_array, _to_tensor))
        self._keys = {id(tensor): key for key, tensor in reversed(list(weights.items()))}
        self._bound: dict[int, int] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._thread: int | None = threading.get_ident()  # None while an operator runs

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor) and value._is_initialized()

    def bind(self, tensor: Any, value: int) -> int:
        self._bound[id(tensor)] = value
        self._alive.append(tensor)
        return value

    def value_of(self, tensor: Any) -> int:
        if id(tensor) not in self._bound:
            key = self._keys.get(id(tensor))
            self.bind(tensor, self.tape.add(tensor if key else tensor.clone(), key=key))
        return self._bound[id(tensor)]

    def keep(self, node: Node, results: list[Any]) -> None:
        for result, value in zip(results, self.tape.append(node, [each.clone() for each in results]), strict=True):
            self.bind(result, value)

    def wrapped(self, name: str, function: Any) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._thread != threading.get_ident():
                return function(*arguments, **keywords)
            self._thread = None
            try:
                return self._dispatch(name, function, arguments, keywords)
            finally:
                self._thread = threading.get_ident()

        return wrapper

    def _dispatch(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        writes = name == "_setitem_dygraph" or (name.endswith("_") and not name.endswith("__"))
        if not writes or not self.is_tensor(arguments[0]):
            return self._operate(name, function, arguments, keywords)

        def on_copy(first: Any, *others: Any, **words: Any) -> Any:
            function(copy := first.clone(), *others, **words)
            return copy

        changed = self._operate(name.removesuffix("_"), on_copy, arguments, keywords)
        result = function(*arguments, **keywords)
        for tensor in (arguments[0], *self.tensors_in(result)[:1]):
            self.bind(tensor, self.value_of(self.tensors_in(changed)[0]))
        return result

    def _operate(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        if name in _ARITHMETIC and len(arguments) == 2 and not keywords:
            return self.record(_ARITHMETIC[name], name.strip("_"), function, *arguments)
        if name in ("matmul", "bmm", "__matmul__"):
            return self._product(*arguments, **keywords)
        if name in ("linear", "linear_v2"):
            tensor, weight, bias, *is_transposed = arguments
            return self.affine(self._product(tensor, weight, False, *is_transposed), None, bias, [-1])
        if name == "scale" and isinstance(arguments[1], float | int) and arguments[3]:
            scaled = self.arithmetic(Kind.MULTIPLY, arguments[0], arguments[1])
            return self.arithmetic(Kind.ADD, scaled, arguments[2]) if arguments[2] else scaled
        if name == "dropout" and arguments[3]:  # evaluation mode, in which Paddle's older kind scales
            factor = 1.0 if arguments[4] == "upscale_in_train" else 1.0 - float(arguments[2])
            return self.arithmetic(Kind.MULTIPLY, arguments[0], factor)
        if name.removeprefix("depthwise_") in _CONVOLUTIONS:
            return self._convolve(name, *arguments)
        if name == "batch_norm":
            tensor, mean, variance, gain, bias, _, _, epsilon, layout, *_ = arguments
            shape = channel_shape(tensor, 1 if layout.startswith("NC") else -1)
            result = self.affine(self.standardize(tensor, mean, variance, epsilon, shape), gain, bias, shape)
            return (result, *function(*arguments)[1:])
        if name in ("layer_norm", "group_norm", "instance_norm"):
            tensor, gain, bias, epsilon, *options = arguments
            bare = self.record_call(Kind.NORMALIZE, name, function, (tensor, None, None, *arguments[3:]), {}, epsilon)
            shape = channel_shape(tensor, -1 if options[-1:] in (["NHWC"], ["NLC"], ["NDHWC"]) else 1)
            return self.affine(bare, gain, bias, tensor.shape[options[0] :] if name == "layer_norm" else shape)
        if name == "embedding":  # the table comes first on the tape
            return self.record(
                Kind.LOOKUP, name, lambda table, ids: function(ids, table, *arguments[2:]), *arguments[1::-1]
            )
        return self.record_call(_KINDS.get(name, Kind.OTHER), name, function, arguments, keywords)

    def _product(self, x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False, name: Any = None) -> Any:
        left, right = (
            self.record(Kind.MOVE, "transpose", paddle.matrix_transpose, tensor) if is_transposed else tensor
            for tensor, is_transposed in ((x, transpose_x), (y, transpose_y))
        )
        return self.matmul(left, right)

    def _convolve(self, name: str, tensor: Any, kernel: Any, *options: Any) -> Any:
        bias, options = (options[0], options[1:]) if name.endswith("_bias") else (None, options)
        name, scatters = name.removesuffix("_bias"), name.endswith("transpose")
        if name.startswith("depthwise_conv3d"):
            name = "conv3d"
        # conv2d alone takes the dilation before the groups.
        dilation, groups = options[-3:-1] if name == "conv2d" else options[-2:-4:-1]
        axes = tuple(range(tensor.ndim))
        data_axes = axes if options[-1].startswith("NC") else (0, axes[-1], *axes[1:-1])
        kernel_axes = (1, 0, *axes[2:]) if scatters else axes
        settings = Convolution(data_axes, kernel_axes, data_axes, tuple(options[0]), tuple(dilation), groups, scatters)
        function = getattr(paddle._C_ops, name)
        result = self.record_call(Kind.CONVOLUTION, "conv", function, (tensor, kernel, *options), {}, settings)
        return self.affine(result, None, bias, channel_shape(result, data_axes[1]))


def _to_array(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, paddle.Tensor):
        return np.asarray(tensor)
    return np.asarray((tensor.astype("float32") if "float16" in str(tensor.dtype).lower() else tensor).numpy())


def _to_tensor(array: np.ndarray, like: Any, casts: bool) -> Any:
    tensor = paddle.to_tensor(np.array(array, order="C"))
    return tensor.astype(like.dtype) if casts else tensor
