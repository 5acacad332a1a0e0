"""The files and folders that torch has written over the years."""
