"""A module for each scheme: `recognize` finds its tensors, and `decoder` checks all that is said of them."""
