"""Following a run: the numbers of each update, the sampled updates, and the replay of one that has failed."""
