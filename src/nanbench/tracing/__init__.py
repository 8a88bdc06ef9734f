"""One operation of a step: its module, its line, the state around it, and what fp32 would have given."""
