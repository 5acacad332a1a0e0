"""Rule text to plan to export; suggestions; verification."""
