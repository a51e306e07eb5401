"""One step, the loop over steps, and the launcher."""
