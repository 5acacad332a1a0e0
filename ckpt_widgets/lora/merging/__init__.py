"""Fitting an adapter to a base, and merging the two."""
