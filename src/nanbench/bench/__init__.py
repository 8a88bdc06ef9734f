"""The benchmark. It uses the tool, which knows nothing of it."""
