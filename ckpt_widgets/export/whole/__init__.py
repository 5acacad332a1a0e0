"""A training checkpoint in its own nesting, with the rules applied to the weights and to all that mirrors them."""
