"""Conversion pairs at small width, whose truth comes from the real libraries."""
