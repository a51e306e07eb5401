"""The mesh of ranks, and the one place through which they exchange bytes."""
