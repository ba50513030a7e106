"""From a model's parts to a library for any system, under any name. Nothing here needs TVM."""

from .compiled import Compiled
from .platforms import SYSTEMS, Platform
from .tools import compiler, run_tool, zig
from .universal import Universal
