"""What the tool found: its types, its files and its English. None of it needs torch."""
