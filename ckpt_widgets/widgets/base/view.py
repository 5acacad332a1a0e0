"""The widget that carries panels to the browser and their answers back."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import anywidget
import pandas as pd
import traitlets

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.widgets.base.bundles import bundle
from ckpt_widgets.widgets.base.header import HeaderPanel, HeaderState
from ckpt_widgets.widgets.base.options import Options
from ckpt_widgets.widgets.base.panel import Panel, PanelState, Request
from ckpt_widgets.widgets.base.scope import Scope
from ckpt_widgets.widgets.base.static import headline, headline_html
from ckpt_widgets.widgets.base.wire import describe_error, encode

Role = Literal["source", "target", "compare", "base"]


@dataclass
class Choice:
    """Something that the user may pick, and the name of what it is now: empty for nothing."""

    role: Role
    current: str


@dataclass
class ViewState:
    """What the browser always knows. `version` rises with each change."""

    version: int
    searchable: bool
    header: HeaderState
    panels: list[PanelState]
    choices: list[Choice]


def as_scope(source: Any, group: str | None = None) -> Scope:
    """Another widget's scope, which links the two, or a new one on any source that `Checkpoint` takes."""
    if not isinstance(source, View):
        return Scope(as_checkpoint(source) if group is None else Checkpoint(source, group), source)
    if group is not None:
        source._scope.open_group(group)
    return source._scope


class View(Options, anywidget.AnyWidget):
    """One widget model for any number of panels. With several, it shows them as tabs."""

    _esm = traitlets.Unicode().tag(sync=True)
    _bundles = traitlets.Dict().tag(sync=True)
    _first_screen = traitlets.Dict().tag(sync=True)
    _state = traitlets.Dict().tag(sync=True)
    _panels: dict[str, Panel] = {}  # noqa: RUF012 - so that close() works on a widget whose source did not open

    def __init__(self, panels: Sequence[Panel], *, searchable: bool = True, **options: Any) -> None:
        try:
            self._set_up(panels, searchable, options)
        except Exception:
            for panel in panels:  # some have started to scan, or joined another widget's scope
                panel.close()
            raise

    def _set_up(self, panels: Sequence[Panel], searchable: bool, options: dict[str, Any]) -> None:
        if unknown := [name for name in options if name.startswith("_") or not hasattr(type(self), name)]:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        self._scope, self._is_searchable = panels[0].scope, searchable
        self._header = HeaderPanel(self._scope)
        self._replaced: list[Panel] = []
        self._panels = {panel.name: panel for panel in (self._header, *panels)}
        # A widget's own trait that is named like a panel's setting stands for it.
        shared = [(panel, name) for panel in panels for name in panel.traits(sync=True) if self.has_trait(name)]
        with self._scope.lock:
            for panel, name in shared:
                setattr(panel, name, options.get(name, getattr(panel, name)))
            super().__init__(
                _esm=bundle("shell").code,
                _bundles={panel.name: _describe_bundle(panel) for panel in panels if _may_show(panel)},
                _first_screen=record_replies((panel, panel.first_screen()) for panel in self._shown_first()),
                _state=self._describe(0),
                **options,
            )
            self._scope.publishers.append(self._publish)
        for panel, name in shared:
            traitlets.link((panel, name), (self, name))
        self.on_msg(self._receive)

    @property
    def checkpoint(self) -> Checkpoint:
        """The group that is open."""
        return self._scope.checkpoint

    @property
    def selection(self) -> pd.DataFrame:
        """The rows of `checkpoint.frame` that pass the search and every click."""
        return self._scope.selection.copy()

    def close(self) -> None:
        """Remove the widget from the page, and stop its background work."""
        if self._panels:
            with self._scope.lock, suppress(ValueError):
                self._scope.publishers.remove(self._publish)
            for panel in (*self._panels.values(), *self._replaced):
                panel.close()
        super().close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {headline(self._scope.checkpoint)}>"

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if bundled := super()._repr_mimebundle_(**options):
            bundled[0]["text/html"] = self._summary_html()
        return bundled

    def _summary_html(self) -> str:
        with self._scope.lock:
            parts = [panel.summary_html() for panel in self._shown_first() if panel.is_relevant()]
            return "\n".join(filter(None, [headline_html(self._scope.checkpoint), *parts]))

    def _shown_first(self) -> Iterable[Panel]:
        """The panels that are worked out before the widget shows, for its first screen and its static summary."""
        return self._panels.values()

    def _choices(self) -> list[Choice]:
        return []

    def _put(self, panel: Panel) -> None:
        """Add a panel, or put it in the place of the one of its name. Call it under the lock."""
        if old := self._panels.get(panel.name):
            old.detach()
            self._replaced = [*filter(Panel.is_busy, self._replaced), old]
        panel.revision += old.revision + 1 if old else 0
        panel.generation = old.generation + 1 if old else 1
        self._panels = self._panels | {panel.name: panel}

    def _describe(self, version: int) -> dict[str, Any]:
        panels = [panel.state() for panel in self._panels.values()]
        return encode(ViewState(version, self._is_searchable, self._header.describe(), panels, self._choices()), [])

    def _publish(self) -> None:
        version = self._state["version"]
        if (state := self._describe(version)) != self._state:
            self._state = {**state, "version": version + 1}

    def _receive(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        name, _, method = request["name"].partition(".")
        buffers: list[bytes] = []
        reply: dict[str, Any]
        try:
            with self._scope.batch():
                if name not in self._panels:
                    raise CheckpointError(f"This widget has no {name} view.")
                if method == "bundle":
                    reply = {"value": bundle(name).code}
                else:
                    reply = _reply(self._panels[name], method, request["params"], buffers)
        except Exception as error:
            reply = {"error": describe_error(error)}
        # Hosts do not keep a trait's update in order with messages, so a browser that is behind gets both at once.
        if request.get("version") != self._state["version"]:
            reply["state"] = self._state
        self.send({"id": request["id"], **reply}, buffers)


def record_replies(asked: Iterable[tuple[Panel, Iterable[Request]]]) -> dict[str, Any]:
    """Replies made ahead of their requests."""
    buffers: list[bytes] = []
    replies = [
        {"name": f"{panel.name}.{method}", "params": params, **_reply(panel, method, params, buffers)}
        for panel, requests in asked
        if panel.is_relevant()
        for method, params in requests
    ]
    return {"replies": replies, "buffers": buffers}


def _reply(panel: Panel, method: str, params: dict[str, Any], buffers: list[bytes]) -> dict[str, Any]:
    try:
        return {"value": encode(panel.answer(method, params), buffers), "revision": panel.revision}
    except Exception as error:
        return {"error": describe_error(error), "revision": panel.revision}


def _may_show(panel: Panel) -> bool:
    """A lazy panel that has no tab yet gets its code when it has one."""
    return bool(panel.title) and (panel.is_relevant() or not panel.is_lazy)


def _describe_bundle(panel: Panel) -> dict[str, str]:
    code, digest = bundle(panel.name)
    return {"digest": digest} if panel.is_lazy else {"digest": digest, "code": code}
