"""What takes the place of PyTorch's own functions and layers while a model is traced."""
