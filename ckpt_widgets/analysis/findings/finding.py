"""One finding, and the words for each kind."""

from typing import NamedTuple

from ckpt_widgets.model.names import roles

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
LEARNT = [roles.MATRIX, roles.UPDATE, roles.GAIN, roles.BIAS, roles.VECTOR]


class Wording(NamedTuple):
    label: str
    of_one: str  # with the key
    of_several: str  # with their number


KINDS = {
    "nan": Wording("NaN", "{} holds NaN", "{} tensors hold NaN"),
    "inf": Wording("Inf", "{} holds infinity", "{} tensors hold infinity"),
    "negative": Wording("negative", "{} is negative", "{} variances or second moments are negative"),
    "config": Wording("config", "{} disagrees with the weights", "{} fields of the config disagree with the weights"),
    "absent": Wording("absent", "{} is not whole", "{} parts of the checkpoint are absent"),
    "zero": Wording("all zero", "{} is all zero", "{} tensors are all zero"),
    "constant": Wording("constant", "{} is constant", "{} tensors are constant"),
    "scale": Wording("scale", "{} is far off the usual scale", "{} tensors are far off the usual scale"),
    "float16": Wording("float16 overflow", "{} would overflow float16", "{} tensors would overflow float16"),
    "duplicate": Wording("duplicate", "{} duplicates another", "{} tensors duplicate another"),
    "unread": Wording("unreadable", "{} cannot be read", "{} tensors cannot be read"),
}


class Finding(NamedTuple):
    key: str  # a tensor's; "group/key" for an optimizer's entry beside the weights; or a file's name
    finding: str  # one of KINDS
    severity: str
    message: str
