"""Running rules on folded keys: a template and its columns of numbers stand for many keys at once."""
