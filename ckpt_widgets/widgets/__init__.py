"""The anywidget classes: traits and messages, no arithmetic."""
