"""The host program: the code around the kernels, which allocates, calls, loops and branches."""

from .lowering import lower
from .printing import Source, c_source, kernel_name
from .statements import HostLibrary, HostProgram
