"""Following a run: the watch, its incidents, and what a dead run leaves."""
