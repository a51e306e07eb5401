"""From token streams to the samples of each step."""
