"""The one training loop, and what surrounds it: batches, checkpoints, evaluation and the record."""
