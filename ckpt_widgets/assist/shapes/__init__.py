"""Which ops turn this shape into that: `solver` finds them, and `hints` puts them to the user."""

from ckpt_widgets.assist.shapes.hints import shape_fixes, shape_hint

__all__ = ["shape_fixes", "shape_hint"]
