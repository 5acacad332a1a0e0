"""Whatever proposes rules: suggestions, quick fixes, ports and the inverse."""
