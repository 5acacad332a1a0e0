"""Checkpoint in, DataFrame out."""
