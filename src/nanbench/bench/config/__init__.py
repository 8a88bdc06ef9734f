"""Recipes and suites: reading them, and refusing what is wrong before any work."""
