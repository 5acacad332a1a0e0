"""An explorer as one HTML page that needs no kernel and no network. js/offline serves the views from it."""

import gzip
import json
import os
from base64 import b64encode
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from ckpt_widgets.analysis.modules import separator_of
from ckpt_widgets.analysis.summary import mask_rows
from ckpt_widgets.core.columns import number_values
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.widgets.base import Panel, View
from ckpt_widgets.widgets.base.bundles import bundle
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.view import record_replies
from ckpt_widgets.widgets.base.wire import encode

_MAX_ROWS = 10_000  # of a table that the page cannot work out from the frame
_POLICY = "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data:"
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{title}</title>
<main style="max-width: 1200px; margin: 16px auto"><noscript>{summary}</noscript></main>
<script id="saved" type="application/octet-stream">{saved}</script>
<script type="module">{code}</script>
</html>
"""


def check_destination(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".html", ".htm"):
        raise CheckpointError(f"{file} does not end in .html, so a browser would not open it. Pick another name.")
    if file.exists() and not overwrite:
        raise CheckpointError(f"{file} exists. Pass overwrite=True to replace it, or pick another name.")
    return file


def save_page(view: View, file: Path) -> None:
    scope = view._scope
    with scope.lock:
        filters, scope.filters = scope.filters, {}
        try:
            saved = json.dumps(_contents(view), default=lambda raw: b64encode(raw).decode())
            summary = view._summary_html()
        finally:
            scope.filters = filters
    page = _PAGE.format(
        policy=_POLICY,
        title=escape(encode(f"{scope.checkpoint.name} [{scope.checkpoint.group}]", [])),
        summary=summary,
        # As base64, no key can be read as markup.
        saved=b64encode(gzip.compress(saved.encode(), 6, mtime=0)).decode(),
        code=bundle("offline").code,
    )
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(page, encoding="utf-8")
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"{file} cannot be written: {error.strerror}. Pick another place.") from error


def _contents(view: View) -> dict[str, Any]:
    asked = [(panel, list(_whole_tables(panel))) for panel in view._panels.values() if panel.is_relevant()]
    tabs = [panel.name for panel, requests in asked if requests]
    recording = record_replies(asked)
    state: dict[str, Any] = view._describe(0) | {"choices": []}
    state["panels"] = [
        {**panel, "revision": 0, "jobs": {}, "title": panel["title"] if panel["name"] in tabs else ""}
        for panel in state["panels"]
    ]
    return {
        "state": state,
        "bundles": {name: bundle(name)._asdict() for name in tabs},
        "recording": recording,
        "tensors": _tensors(view),
    }


def _whole_tables(panel: Panel) -> Iterable[Request]:
    for method, params in panel.saved_requests():
        yield method, params | {"start": 0, "stop": _MAX_ROWS} if "stop" in params else params


def _tensors(view: View) -> dict[str, Any]:
    """The frame, as its distinct rows and a code for each key."""
    checkpoint = view.checkpoint
    frame, records = checkpoint.frame, checkpoint.records.values()
    masks = set(mask_rows(frame))
    columns = {name: frame[name].tolist() for name in frame} | {
        "is_mask": [row in masks for row in range(len(frame))],
        "offset": [record.offset for record in records],
        "native_name": [record.native_name for record in records],
        "true_shape": [weight.shape if (weight := checkpoint.quantized.get(key)) else None for key in checkpoint],
    }
    codes, distinct = number_values(zip(*columns.values(), strict=True))
    facts = [dict(zip(columns, row, strict=True)) for row in distinct]
    return encode(
        {"keys": frame.index, "codes": codes.tolist(), "facts": facts, "separator": separator_of(frame.index)}, []
    )
