"""A config against the weights that it describes: where the two disagree, and how it must change to follow them."""
