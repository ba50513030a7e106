"""One short function for each operator, registered when its module is imported."""

from . import (
    arithmetic,
    captured,
    control,
    counting,
    creation,
    images,
    indexing,
    layers,
    matrices,
    ordering,
    python,
    quantized,
    recurrent,
    reductions,
    sampling,
    special,
    spectra,
    views,
    windows,
)
