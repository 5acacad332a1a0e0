"""Quantized weights: which tensors make one, and how to decode it."""
