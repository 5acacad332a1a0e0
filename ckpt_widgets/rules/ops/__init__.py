"""The ops of the rule language. A new op is one class, listed here."""

from difflib import get_close_matches

from ckpt_widgets.rules.fields import Field
from ckpt_widgets.rules.ops import adapting, base, folding, layout, numeric, ordering, parts, quantize
from ckpt_widgets.rules.ops.base import Op, OpError

OPS: dict[str, type[Op]] = {
    op.word: op
    for op in (
        *(layout.Transpose, layout.Permute, layout.Reshape, layout.Squeeze, layout.Unsqueeze, layout.Slice, layout.Pad),
        *(parts.Split, parts.Concat, parts.Interleave, parts.Deinterleave, parts.Stack, parts.Unstack),
        *(layout.RopeToHalves, layout.RopeToPairs, numeric.Cast, numeric.Scale, numeric.Add),
        *(ordering.Flip, ordering.Reorder, ordering.Prepend, ordering.Zeros, ordering.Identity),
        *(folding.Sum, folding.Multiply, folding.FoldNorm, folding.FoldNormBias, folding.WeightNorm, folding.Lengths),
        *(adapting.Grow, adapting.Channels, adapting.ResizeGrid),
        *(quantize.Quantize, base.Dequantize, base.Copy, base.Drop, base.Call),
    )
}
USAGE: dict[str, tuple[str, str]] = {
    "where": ("where CONDITION", "Run the rule only where ndim, shape, dtype or a capture meets the condition."),
    **{word: (f"{word} {op.arguments}".strip(), op.__doc__ or "") for word, op in OPS.items()},
}


def parse_op(field: Field) -> Op:
    name, *arguments = field.words() or [field]
    word = name.text.lower()
    if word not in OPS:
        close = get_close_matches(word, USAGE, 1)
        advice = f"Did you mean {close[0]}?" if close else f"The ops are {', '.join(USAGE)}."
        raise name.error(f"There is no op {name.text!r}. {advice}")
    place = field.part(arguments[0].start - field.start) if arguments else field
    try:
        return OPS[word].read([argument.text for argument in arguments])
    except OpError as error:
        raise place.error(str(error)) from None
    except (ValueError, TypeError, ZeroDivisionError):
        raise place.error(f"{word} is written: {USAGE[word][0]}.") from None
