"""The rule editor, alone and as a tab of the explorer."""

from ckpt_widgets.widgets.editor.widget import KeyMappingEditor

__all__ = ["KeyMappingEditor"]
