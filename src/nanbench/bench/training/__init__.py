"""The one loop: updates, checkpoints, held-out checks, and a run from start to record."""
