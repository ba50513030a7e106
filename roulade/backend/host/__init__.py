"""The host program: the code around the kernels, which allocates, calls, loops and branches."""

from .allocation import Constants
from .lowering import lower
from .printing import Source, by_level, c_source, kernel_name
from .repacking import LevelConstants
from .statements import HostLibrary, HostProgram
