"""One finding, and the words for each kind."""

from typing import NamedTuple

from ckpt_widgets.model import roles

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
LEARNT = [roles.MATRIX, roles.UPDATE, roles.GAIN, roles.BIAS, roles.VECTOR]


class Wording(NamedTuple):
    label: str
    of_one: str
    of_several: str


KINDS = {
    "nan": Wording("NaN", "holds NaN", "hold NaN"),
    "inf": Wording("Inf", "holds infinity", "hold infinity"),
    "zero": Wording("all zero", "is all zero", "are all zero"),
    "constant": Wording("constant", "is constant", "are constant"),
    "scale": Wording("scale", "is far off the usual scale", "are far off the usual scale"),
    "float16": Wording("float16 overflow", "would overflow float16", "would overflow float16"),
    "duplicate": Wording("duplicate", "duplicates another", "duplicate another"),
    "unread": Wording("unreadable", "cannot be read", "cannot be read"),
}


class Finding(NamedTuple):
    key: str
    finding: str  # one of KINDS
    severity: str
    message: str
