"""What `Converter.verify` found."""

import base64
import io
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ckpt_widgets.verify.models import Models

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SMALLEST_DRAWN, _LARGEST_DRAWN = 1e-9, 1e3
_ROWS_SHOWN = 6


@dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """True if the outputs of the two models were compared, and agree."""

    ok: bool
    first_divergence: str | None  # a layer of the target model
    suspects: tuple[str, ...]  # the layers whose weights can explain it
    proposal: str | None  # whole rule text that agrees, or that comes much nearer
    output_error: float | None
    tolerance: float
    frame: pd.DataFrame  # a row per call of a mapped layer: layer, source, input_error, error, status, rules
    notes: tuple[str, ...]  # the verdict first
    rules: str = ""  # the text that it was made for
    proven_keys: frozenset[str] = frozenset()  # filled by the rules, and behind outputs that agree
    cause: str | None = None  # where the weights are right and the models' code differs
    models: Models | None = None

    def stale(self) -> "Verification":
        """What is left of it once the rules have changed."""
        verdict = "The rules have changed since the models were run, so nothing is proven. Verify them again."
        return replace(
            self, ok=False, proven_keys=frozenset(), notes=(verdict, *(f"Before: {note}" for note in self.notes[:1]))
        )

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(self.notes)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Each mapped layer's error in call order, against the tolerance."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(figsize=(7, 2.8), layout="constrained").add_subplot()
        errors = self.frame["error"].to_numpy(float).clip(_SMALLEST_DRAWN, _LARGEST_DRAWN)
        calls, diverges = np.arange(len(errors)), (self.frame["status"] == "diverges").to_numpy()
        ax.plot(calls, errors, color="#9aa4b2", linewidth=1)
        ax.plot(calls[~diverges], errors[~diverges], "o", color="#0072b2", markersize=4, label="agrees")
        ax.axhline(self.tolerance, color="#5f6b7a", linestyle="--", linewidth=1, label="tolerance")
        if diverges.any():
            first = int(diverges.argmax())
            ax.plot(calls[diverges], errors[diverges], "x", color="#d55e00", markersize=5, label="diverges")
            ax.axvline(first, color="#d55e00", linewidth=1, alpha=0.4)
        if self.first_divergence is not None:
            ax.set_title(f"First divergence: {self.first_divergence}", loc="left", fontsize=10, parse_math=False)
        ax.set(yscale="log", xlabel="mapped layers, in call order", ylabel="relative error")
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
        return ax

    def _repr_html_(self) -> str:
        from matplotlib.figure import Figure

        figure, image = Figure(figsize=(7, 2.6), layout="constrained"), io.BytesIO()
        if len(self.frame):
            self.plot(ax=figure.add_subplot())
        figure.savefig(image, format="png", dpi=150)
        verdict, *rest = map(escape, self.notes)
        parts = [f"<p><b>{verdict}</b></p>", *(f'<p style="white-space:pre-wrap">{note}</p>' for note in rest)]
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        if len(self.frame):
            parts.append(f'<img src="{source}" width="680" alt="The error of each mapped layer, in call order">')
        if self.first_divergence is not None:
            start = max(int((self.frame["status"] == "diverges").argmax()) - _ROWS_SHOWN + 2, 0)
            parts.append(self.frame.iloc[start : start + _ROWS_SHOWN].to_html(float_format="{:.1e}".format, na_rep=""))
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
