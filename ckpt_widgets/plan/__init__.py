"""Rules on keys: the engine, statuses and lints."""
