"""What torch and Paddle share: operators are written down as they run, and the fused ones are taken apart."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ckpt_widgets.verify.tracing.tape import Contraction, Kind, Node, Tape

_SEQUENCES = (list, tuple)
_OPERATORS: dict[Kind, Callable[[Any, Any], Any]] = {
    Kind.ADD: operator.add,
    Kind.SUBTRACT: operator.sub,
    Kind.MULTIPLY: operator.mul,
    Kind.DIVIDE: operator.truediv,
}


class EagerRecorder(ABC):
    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def value_of(self, tensor: Any) -> int:
        """Its number on the tape. A tensor that is new to the tape is a constant."""

    @abstractmethod
    def keep(self, node: Node, results: list[Any]) -> None: ...

    def record(self, kind: Kind, name: str, function: Callable[..., Any], *operands: Any, settings: Any = None) -> Any:
        """Run a function of tensors and plain numbers that changes none of them."""
        inputs = [self.value_of(each) if self.is_tensor(each) else self.tape.add(each) for each in operands]
        result = function(*operands)
        node = Node(kind, name, inputs, [], lambda *given: self.tensors_in(function(*given)), settings)
        self.keep(node, self.tensors_in(result))
        return result

    def record_call(
        self, kind: Kind, name: str, function: Any, arguments: Sequence[Any], keywords: Any, settings: Any = None
    ) -> Any:
        """The same for any arguments. Only the tensors among them are inputs."""

        if not keywords and self.is_tensor(arguments[0] if arguments else None) and not self.tensors_in(arguments[1:]):
            return self.record(kind, name, lambda each: function(each, *arguments[1:]), arguments[0], settings=settings)

        def call(*tensors: Any) -> Any:
            supply = iter(tensors)
            given = self._filled(arguments, supply)
            return function(*given, **{word: self._filled(each, supply) for word, each in keywords.items()})

        return self.record(kind, name, call, *self.tensors_in([arguments, list(keywords.values())]), settings=settings)

    def tensors_in(self, value: Any) -> list[Any]:
        if isinstance(value, _SEQUENCES):
            return [tensor for item in value if type(item) is not int for tensor in self.tensors_in(item)]
        return [value] if self.is_tensor(value) else []

    def _filled(self, value: Any, supply: Any) -> Any:
        if isinstance(value, _SEQUENCES):
            return (list if isinstance(value, list) else tuple)(self._filled(item, supply) for item in value)
        return next(supply) if self.is_tensor(value) else value

    def arithmetic(self, kind: Kind, left: Any, right: Any) -> Any:
        return self.record(kind, kind.name.lower(), _OPERATORS[kind], left, right)

    def reshape(self, tensor: Any, shape: Sequence[int]) -> Any:
        sizes = list(shape)
        if list(tensor.shape) == sizes:
            return tensor
        return self.record(Kind.MOVE, "reshape", lambda each: each.reshape(sizes), tensor)

    def matmul(self, left: Any, right: Any) -> Any:
        """`left @ right`, where `right` is one matrix or both are stacks of them."""
        ndim = len(left.shape)
        if len(right.shape) <= 2:
            settings = Contraction(((ndim - 1,), (0,)))
        elif tuple(left.shape[:-2]) == tuple(right.shape[:-2]):
            settings = Contraction(((ndim - 1,), (ndim - 2,)), (tuple(range(ndim - 2)),) * 2)
        else:
            return self.record(Kind.OTHER, "matmul", operator.matmul, left, right)
        return self.record(Kind.MATMUL, "matmul", operator.matmul, left, right, settings=settings)

    def affine(self, tensor: Any, gain: Any, bias: Any, shape: Sequence[int]) -> Any:
        """`shape` lays the gain and the bias along the tensor's channels. Either may be None."""
        if gain is not None:
            tensor = self.arithmetic(Kind.MULTIPLY, tensor, self.reshape(gain, shape))
        return tensor if bias is None else self.arithmetic(Kind.ADD, tensor, self.reshape(bias, shape))

    def standardize(self, tensor: Any, mean: Any, variance: Any, epsilon: float, shape: Sequence[int]) -> Any:
        """A batch norm in evaluation mode, without its gain and bias."""
        centred = self.arithmetic(Kind.SUBTRACT, tensor, self.reshape(mean, shape))
        widened = self.arithmetic(Kind.ADD, self.reshape(variance, shape), epsilon)
        factor = self.record(Kind.ROOT, "rsqrt", operator.methodcaller("rsqrt"), widened)
        return self.arithmetic(Kind.MULTIPLY, centred, factor)


def channel_shape(tensor: Any, axis: int = 1) -> list[int]:
    """The shape that lays a vector along one axis of a tensor."""
    return [tensor.shape[axis], *[1] * (len(tensor.shape) - 1 - axis % len(tensor.shape))]
