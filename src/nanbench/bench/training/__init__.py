"""The one loop: updates, checkpoints, held-out checks, and a cell from start to record."""
