"""The plan behind the Snakefile."""
