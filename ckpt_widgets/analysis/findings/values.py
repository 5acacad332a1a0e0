"""Tensors that are constant, too large for float16, or negative where they cannot be."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.findings.finding import ERROR, LEARNT, NOTE, WARNING, Finding
from ckpt_widgets.model.names import roles
from ckpt_widgets.model.names.words import split_leaf

_FLOAT16_OVERFLOW = 65520  # the least magnitude that rounds to infinity


def constants(table: pd.DataFrame) -> Iterator[Finding]:
    table = table[table["role"].isin([*LEARNT, roles.SCALES]) & (table["numel"] > 1)]
    # Complex values of one magnitude need not be equal.
    is_constant = (table["min"] == table["max"]) & (table["nan"] + table["inf"] == 0)
    is_constant &= (table["max"] == 0) | ~table["dtype"].isin(["complex32", "complex64", "complex128"])
    # Layers that all hold the same constant were initialized so; a few among trained ones were not.
    siblings = table["numel"].groupby(table["template"]).transform("size")
    alike = is_constant.groupby([table["template"], table["max"]], dropna=False).transform("sum")
    is_usual = is_constant.groupby([table["role"], table["max"]], dropna=False).transform("sum") > 1
    is_usual = is_usual.where(siblings == 1, alike == siblings)
    untrained = is_constant[table["role"] == roles.UPDATE].all()
    found = table.assign(is_usual=is_usual, has_siblings=siblings > 1)[is_constant]
    for key, role, value, usual, has_siblings in found[["role", "max", "is_usual", "has_siblings"]].itertuples():
        finding, fact = ("zero", "Every value is zero") if value == 0 else ("constant", f"Every value is {value:.6g}")
        stands_out = has_siblings and not usual
        if role == roles.UPDATE and value == 0 and untrained:
            yield Finding(key, finding, NOTE, f"{fact}: the adapter is untrained.")
        elif role in (roles.MATRIX, roles.UPDATE) or (role == roles.SCALES and value == 0):
            yield Finding(key, finding, WARNING, f"{fact}.")
        elif role == roles.GAIN and value == 0 and usual:
            yield Finding(
                key, finding, NOTE, f"{fact}, as in other layers: they start at zero, or add 1 to their gain."
            )
        elif role == roles.GAIN and (value == 0 or (value != 1 and stands_out)):
            yield Finding(key, finding, WARNING, f"{fact}, unlike the gains of other layers.")
        elif stands_out and role != roles.SCALES:
            yield Finding(key, finding, NOTE, f"{fact}, unlike in sibling layers: it may not have been trained.")


def negative_variances(table: pd.DataFrame) -> Iterator[Finding]:
    for key, least in table["min"][(table["min"] < 0) & (table["role"] == roles.BUFFER)].items():
        if split_leaf(str(key))[1] in ("running_var", "moving_variance", "_variance"):
            yield Finding(
                str(key), "negative", ERROR, f"Goes down to {least:.3g}, but it is a variance. Its root is NaN."
            )


def float16_overflows(table: pd.DataFrame) -> Iterator[Finding]:
    largest = np.maximum(-table["min"], table["max"])
    found = table.assign(largest=largest)[(largest >= _FLOAT16_OVERFLOW) & (table["role"] != roles.SENTINEL)]
    for key, dtype, role, value, scheme in found[["dtype", "role", "largest", "quantization"]].itertuples():
        if not dtype.startswith(("int", "uint")) and scheme is None:
            message = f"Reaches a magnitude of {value:.3g}, which becomes infinity in float16 (at most 65,504)."
            yield Finding(key, "float16", WARNING if role in LEARNT else NOTE, message)
