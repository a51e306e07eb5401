"""Refine a cluster from files that its owners already have. Each module parses one format and applies it."""
