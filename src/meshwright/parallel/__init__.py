"""The four parallelisms, on plain tensors. None of them knows the model."""
