"""Proving a port right by running both models."""
