"""From a source to its contents. `opening` is the way in, and `table` lists the formats."""
