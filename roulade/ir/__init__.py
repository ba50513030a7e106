"""A small typed SSA graph with symbolic sizes."""

from .control import DataDim, If, Let, Loop, Require
from .graph import DTYPES, Graph, Node, Op, Program, Type, Value, building, emit, originating
from .indexing import Index
from .sizes import Expr, Shape, Size, Symbol
