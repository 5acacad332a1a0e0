"""What every widget is made of: a `View` shows `Panel`s, which answer the browser about a shared `Scope`."""

from ckpt_widgets.widgets.base.jobs import Job
from ckpt_widgets.widgets.base.panel import Panel, answers
from ckpt_widgets.widgets.base.scope import Badge, Scope
from ckpt_widgets.widgets.base.view import View, as_scope
from ckpt_widgets.widgets.base.wire import FIRST_PAGE, Page, Table, Tone

__all__ = [
    "FIRST_PAGE",
    "Badge",
    "Job",
    "Page",
    "Panel",
    "Scope",
    "Table",
    "Tone",
    "View",
    "answers",
    "as_scope",
]
