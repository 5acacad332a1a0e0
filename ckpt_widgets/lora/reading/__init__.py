"""Reading a checkpoint's index as an adapter, or as a model's own experts."""
