"""The operators: a few primitives, each defined once, and composites written from them.

Calling one appends nodes to the graph being built, and folds what is constant.
"""

from .appends import end_to_end
from .arithmetic import known_size
from .checks import axes_of, axis_of, require, require_equal
from .concatenation import concat, pad, stack
from .contraction import contract, linear, matmul
from .elementwise import (
    absolute,
    apply,
    arange,
    as_value,
    cast,
    clamp,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    fmod,
    is_nan,
    log,
    maximum,
    minimum,
    positions,
    power,
    remainder,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from .flow import cond, data_dim
from .fourier import dft
from .layers import (
    attention,
    batch_norm,
    elu,
    gelu,
    group_norm,
    hard_sigmoid,
    in_float32,
    instance_norm,
    layer_norm,
    leaky_relu,
    log_softmax,
    log_sum_exp,
    moments,
    per_channel,
    relu,
    rms_norm,
    silu,
    softmax,
    softplus,
)
from .lookups import bounded, put, take, take_along
from .loops import for_loop, scan, while_loop
from .ordering import nonzero, search_sorted, sort, top_k
from .places import (
    add_patches,
    corner,
    max_pool_places,
    numbered,
    pad_then_cut,
    place_of_max,
    places_along,
    put_row,
    ravel,
    triangle,
)
from .primitive import constant
from .recurrent import Weights, gru_cell, lstm_cell, recur, rnn_cell
from .reductions import arg_reduce, max_of, mean, min_of, reduce, sum_of, widened
from .sequences import cumulative
from .terms import is_float
from .transposed import conv_transpose
from .views import (
    broadcast_shapes,
    broadcast_to,
    copy,
    flip,
    full,
    known,
    move_axis,
    narrow,
    reshape,
    select,
    slice_axis,
    split,
    squeeze,
    swap_axes,
    tile,
    transpose,
    unsqueeze,
    view,
    with_shape,
)
from .windows import Window, average_pool, conv, max_pool, patches, sum_pool
