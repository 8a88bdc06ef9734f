"""Searches and error rates."""
