"""What a run that has ended left behind: its log and its checkpoints."""
