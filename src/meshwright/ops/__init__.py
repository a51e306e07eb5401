"""Arithmetic on one device, as forward and backward pairs. A step on CPU and CUDA differs only here and in comm."""
