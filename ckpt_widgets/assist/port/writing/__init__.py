"""From what the search found, element by element, to ops and rules."""
