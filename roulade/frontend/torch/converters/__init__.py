"""One short function for each operator, registered when its module is imported."""

from . import arithmetic, creation, layers, python, recurrent, views
