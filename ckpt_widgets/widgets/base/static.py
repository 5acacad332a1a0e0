"""Plain, escaped HTML for where widgets do not run. It has no styles, which GitHub would strip."""

from collections.abc import Iterable, Sequence
from html import escape

from ckpt_widgets.analysis.summary import totals
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.wording import counted, format_bytes, format_count
from ckpt_widgets.widgets.base.wire import encode

_MAX_CELL_CHARACTERS = 300


def headline(checkpoint: Checkpoint) -> str:
    whole = totals(checkpoint.frame)
    masks = f" ({format_count(whole.masks)} of them are masks)" if whole.masks else ""
    params = f"{format_count(whole.params)} {whole.unit}{masks}"
    sizes = f"{params}, {counted(whole.tensors, 'tensor')}, {format_bytes(whole.nbytes)}"
    return encode(f"{checkpoint.name} [{checkpoint.group}]: {sizes}", [])


def headline_html(checkpoint: Checkpoint) -> str:
    return f"<p><b>{escape(headline(checkpoint))}</b></p>"


def table_html(titles: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """A table, or nothing where there are no rows."""
    body = "".join(_row_html("td", row) for row in rows)
    return f"<table><thead>{_row_html('th', titles)}</thead><tbody>{body}</tbody></table>" if body else ""


def _row_html(tag: str, cells: Iterable[object]) -> str:
    texts = (escape(encode(str(cell)[:_MAX_CELL_CHARACTERS], [])) for cell in cells)
    # A dollar sign in an element of its own cannot open a formula.
    return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts).replace("$", "<span>$</span>") + "</tr>"
