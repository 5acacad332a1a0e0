"""The rules that a click in the editor writes."""
