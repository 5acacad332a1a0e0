"""Quantizing weights, in the layout of compressed-tensors."""
