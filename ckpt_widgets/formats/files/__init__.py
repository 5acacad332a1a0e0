"""Files as blobs: where they are, their members, and ranges of them."""
