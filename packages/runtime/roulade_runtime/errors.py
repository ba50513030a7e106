"""The errors of loading and calling a library. The compiler raises them too."""


class RouladeError(Exception):
    """The base of Roulade's errors."""


class ModelError(RouladeError):
    """A model or a library file is broken."""


class InputError(RouladeError):
    """An argument, or its shape or dtype, is wrong."""
