"""What the name of a tensor says: its words, its layer, its role, and its place in an adapter."""
