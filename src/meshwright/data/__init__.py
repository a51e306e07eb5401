"""From files to the tokens of a step. Nothing here imports torch."""
