"""Loads and calls the libraries that Roulade exports. Needs NumPy alone."""

from .errors import InputError, ModelError, RouladeError
from .model import Model, load

__version__ = "0.1.0"

__all__ = ["InputError", "Model", "ModelError", "RouladeError", "load"]
