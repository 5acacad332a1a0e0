"""Getting files onto the disk and into place, so that an interruption or an overwrite loses nothing."""
