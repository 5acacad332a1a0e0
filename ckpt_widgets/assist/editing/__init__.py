"""What the rule editor computes: listings of a plan, completions, and the rules that a click writes."""
