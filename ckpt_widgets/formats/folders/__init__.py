"""Several files as one checkpoint: shards, copies, rank pieces and configs."""
