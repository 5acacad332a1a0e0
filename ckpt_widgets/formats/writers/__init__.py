"""One module for each format that exports."""
