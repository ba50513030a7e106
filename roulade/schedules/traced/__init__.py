"""A task's own computation as TensorIR for MetaSchedule, and the kernels of its traces."""

from .estimates import cycles
from .stages import Declined
from .template import Trace, Traced, declining
