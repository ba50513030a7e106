"""Why native code can end a call. The numbers are stored in libraries, so they never change."""

from enum import IntEnum


class Fault(IntEnum):
    INDEX = 1
    DIVISION = 2
    SIZES = 3
    MEMORY = 4
    ARGUMENT = 5  # Only from C: a pointer is null, or two outputs overlap.
    DEVICE = 6  # A GPU's driver has refused something.
