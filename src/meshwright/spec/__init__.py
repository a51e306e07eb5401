"""Frozen descriptions that the planner and the trainer share. Nothing here imports torch."""
