"""What knows no file and no checkpoint."""
