"""The checks that make failures loud."""
