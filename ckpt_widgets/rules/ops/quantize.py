"""The op that stores a weight as codes and scales."""

from dataclasses import dataclass

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model.quantization.writing.encoding import CODES, SCHEME_NAMES, Layout, encoded
from ckpt_widgets.rules.ops.base import NoInverseError, Op, OpError, Spec, TensorOp


@dataclass(frozen=True)
class Quantize(TensorOp):
    """Store linear layers' weights as int8, float8 or int4, with scales. All other tensors stay as they are."""

    scheme: str
    part: str = CODES  # the planner makes one op for each tensor that the weight becomes
    word, arguments, keeps_count = "quantize", "SCHEME", False
    discards = True

    @classmethod
    def read(cls, words: list[str]) -> Op:
        (word,) = words
        if word.lower() not in SCHEME_NAMES:
            raise OpError(f"There is no scheme {word!r}. The schemes are {', '.join(SCHEME_NAMES)}.")
        return cls(word.lower())

    def __str__(self) -> str:
        return f"quantize {self.scheme}"

    def plan(self, source: Spec) -> Spec:
        if len(source.shape) != 2:
            raise OpError(f"{self} needs a matrix, not shape {list(source.shape)}.")
        part = Layout(self.scheme, *source).parts[self.part]
        return Spec(part.shape, part.dtype)

    def apply(self, record: TensorRecord, key: str = "A tensor") -> TensorRecord:
        return encoded(key, record, self.scheme, self.part)

    def inverse(self, source: Spec) -> Op:
        raise NoInverseError(f"{self} rounds the values")
