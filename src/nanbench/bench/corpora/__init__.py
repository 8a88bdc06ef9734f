"""Reading, checking and preparing corpora, into one dataset format."""
