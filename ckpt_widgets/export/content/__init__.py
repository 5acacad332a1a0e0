"""What goes into the files: the weights, their metadata, and the files that travel with them."""
