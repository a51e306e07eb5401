"""Tokenizing documents once, into a folder of token ids."""
