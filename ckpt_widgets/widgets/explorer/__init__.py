"""The widgets that show every panel as a tab, and their saved page."""

from ckpt_widgets.widgets.explorer.widget import CheckpointExplorer

__all__ = ["CheckpointExplorer"]
