"""Any `nn.Module` as a list of blocks: a causal LM of transformers, or the user's own."""
