"""From conversations to tokens with a loss mask, and from those to packed samples."""
