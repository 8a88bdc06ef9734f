"""Shared layers, and a module for each system. They know nothing of the training loop."""
