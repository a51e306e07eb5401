"""Models as lists of blocks: the hand-tuned families, wrapped modules, and Hugging Face folders in and out."""
