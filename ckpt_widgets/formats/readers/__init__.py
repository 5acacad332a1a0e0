"""One module for each format that opens, with its `sniff` and `index`."""
