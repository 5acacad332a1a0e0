"""Finding rules by running both models."""
