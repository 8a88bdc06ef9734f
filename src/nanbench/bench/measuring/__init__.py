"""What is measured outside a run: a GPU's arithmetic, speed, and published checkpoints."""
