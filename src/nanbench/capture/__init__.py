"""Turning a script's calls into events, and keeping what it takes to make those calls again."""
