"""From a partitioned program and its schedules to a library, for either executor."""

from .library import Level, build, choose_executor, methods_of
