"""Every error that a user can cause."""


class RouladeError(Exception):
    """The base of Roulade's errors."""


class ModelError(RouladeError):
    """A model or a library file is broken."""


class UnsupportedError(RouladeError):
    """The model is valid, but uses something that Roulade cannot compile."""


class InputError(RouladeError):
    """An argument, or its shape or dtype, is wrong."""
