"""One short function for each operator, registered when its module is imported."""

from . import (
    arithmetic,
    captured,
    control,
    creation,
    images,
    indexing,
    layers,
    ordering,
    python,
    recurrent,
    reductions,
    sampling,
    spectra,
    views,
    windows,
)
