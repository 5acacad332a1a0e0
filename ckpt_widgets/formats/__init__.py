"""One module per file format; `table` lists them and `opening` picks among them."""
