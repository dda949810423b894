"""One module for each family of formats. A reader turns stored tensors into entries; a writer does the reverse."""
