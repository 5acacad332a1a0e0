"""The Experts tab, and the same view on its own."""
