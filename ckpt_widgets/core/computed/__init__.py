"""The block engine: tensors that are computed as they are read."""
