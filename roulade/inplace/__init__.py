"""Finds the writes that change a part of a tensor, so that they need not copy the rest.

This only puts them in a form that can run in place. Whether each one does is for the host
program's liveness analysis to decide, once the kernels and their order are known.
"""

from ..ir import Program
from ..simplify import remove_dead
from .growth import agree_on_growth, find_appends
from .readers import read_before_writes
from .updates import find_updates


def write_in_place(program: Program) -> None:
    find_appends(program)
    find_updates(program)
    remove_dead(program.graph)
    read_before_writes(program.graph)
