"""The tier in host memory: who holds it, what a copy is, and how copies travel between nodes."""
