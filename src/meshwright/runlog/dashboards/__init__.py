"""Copies of a run's metrics in TensorBoard and in Weights & Biases, written by processes that training never needs."""
