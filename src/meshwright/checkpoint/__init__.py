"""Sharded checkpoints: their format, and writing, committing and reading them."""
