"""Arithmetic about a run, done without running it. Nothing here imports torch."""
