"""The converters, by family. Importing a module registers its operators."""

from . import (
    algebra,
    batched_scan,
    branches,
    detection,
    elementwise,
    experimental,
    indexing,
    layers,
    layout,
    loops,
    quantization,
    quantization_contrib,
    recurrent,
    reductions,
    resampling,
    sampling,
    sequences,
    sources,
    spectral,
    windows,
)
