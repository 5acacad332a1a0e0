"""What one model's tape says about each of its weights: which operator reads it, and where the result goes."""
