"""One module for each layout that corpora come in. Each has `list_clips(source) -> Listing`."""
