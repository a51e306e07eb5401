"""Arithmetic on one device, as forward and backward pairs. CPU and CUDA differ only here and in comm."""
