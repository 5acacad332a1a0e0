"""Walking the target in order, and choosing the source weights that make its activations agree."""
