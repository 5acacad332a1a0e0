"""Measuring experts, and saying which look wrong."""
