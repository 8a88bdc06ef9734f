"""What is measured outside a cell: a GPU's arithmetic, speed, and published checkpoints."""
