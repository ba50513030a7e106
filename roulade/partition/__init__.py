"""Cuts a graph into fused kernels, and makes one task of kernels that are equal."""

from .attention import fuse_attention
from .kernels import Alias, Kernel, Task
from .loop_groups import LoopGroup, groups_of
from .lowering import partition
