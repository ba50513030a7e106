"""The model in eager PyTorch, for a library to be compared with."""
