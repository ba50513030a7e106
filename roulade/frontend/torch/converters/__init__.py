"""One short function for each operator, registered when its module is imported."""

from . import (
    arithmetic,
    control,
    creation,
    images,
    indexing,
    layers,
    ordering,
    python,
    recurrent,
    reductions,
    spectra,
    views,
    windows,
)
