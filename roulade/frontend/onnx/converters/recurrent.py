"""LSTM, GRU and RNN."""

from collections.abc import Sequence
from functools import partial

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ....ops.quantized import dequantize, quantize_dynamically
from ....ops.recurrent import Activation, Cell, quantized_layer
from ..registry import converts, one_of
from .activations import OF_LAYERS

_ACTIVATIONS = {name.lower(): x for name, x in OF_LAYERS.items()}  # Exporters differ in case.


@converts("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Tanh", "Tanh"),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    functions = _activations(activations, activation_alpha, activation_beta)
    cells = [
        ops.rnn_cell(weights, *_share(functions, k, 1, clip))
        for k, weights in enumerate(_weights(x, w, r, b, 1, direction, hidden_size))
    ]
    return _run(cells, x, r, [initial_h], sequence_lens, direction, layout)


@converts("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    functions = _activations(activations, activation_alpha, activation_beta)
    cells = [
        ops.gru_cell(weights, "zrn", bool(linear_before_reset), _share(functions, k, 2, clip))
        for k, weights in enumerate(_weights(x, w, r, b, 3, direction, hidden_size))
    ]
    return _run(cells, x, r, [initial_h], sequence_lens, direction, layout)


@converts("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    functions = _activations(activations, activation_alpha, activation_beta)
    cells = _lstm_cells(
        _weights(x, w, r, b, 4, direction, hidden_size), r, p, functions, clip, input_forget
    )
    return _run(cells, x, r, [initial_h, initial_c], sequence_lens, direction, layout)


def _coarse(x: Value) -> Value:
    return dequantize(*quantize_dynamically(x))


@converts("com.microsoft::DynamicQuantizeLSTM")
def dynamically_quantized_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    w_scale: Value | None = None,
    w_zero: Value | None = None,
    r_scale: Value | None = None,
    r_zero: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """As in ONNX Runtime, the input is quantised as a whole, and the state at each step."""

    def widened(codes: Value, scale: Value | None, zero: Value | None) -> Value:
        """The codes are transposed. A scale is a direction's, or one of its columns'."""
        if scale is None or zero is None or codes.rank != 3:
            raise ModelError("W and R must have rank 3, and each a scale and a zero point")
        scale, zero = (ops.reshape(v, (codes.shape[0], 1, -1)) for v in (scale, zero))
        return ops.swap_axes(dequantize(codes, scale, zero))

    w, r = widened(w, w_scale, w_zero), widened(r, r_scale, r_zero)
    plain = _weights(x, w, r, b, 4, direction, hidden_size)
    weights, given = zip(*(quantized_layer(own, x, _coarse) for own in plain), strict=True)
    functions = _activations(activations, activation_alpha, activation_beta)
    cells = _lstm_cells(weights, r, p, functions, clip, input_forget)
    return _run(cells, x, r, [initial_h, initial_c], sequence_lens, direction, 0, given)


def _lstm_cells(
    directions: Sequence[ops.Weights],
    r: Value,
    p: Value | None,
    functions: list[Activation],
    clip: float | None,
    input_forget: int,
) -> list[Cell]:
    cells = []
    for k, weights in enumerate(directions):
        peepholes = None
        if p is not None:
            _check_shape("P", p, r.shape[0], 3 * r.shape[2])
            peepholes = dict(zip("iof", ops.split(_of_direction(p, k), 0, 3), strict=True))
        # The gates' inputs are clipped, and the cell state is not.
        own = [*_share(functions, k, 3, clip)[:2], functions[3 * k + 2]]
        cells.append(ops.lstm_cell(weights, "iofg", None, peepholes, own, bool(input_forget)))
    return cells


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes the next alpha and beta, if it has a use for them."""
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        function, defaults = one_of("activations", name.lower(), **_ACTIVATIONS)
        parameters = list(map(next, supplies, defaults))
        return lambda x: function(x, *parameters)

    return list(map(bound, names))


def _share(functions: list[Activation], k: int, count: int, clip: float | None) -> list[Activation]:
    """The activations of direction `k`."""
    own = functions[k * count : (k + 1) * count]
    if len(own) < count:
        raise ModelError(f"it needs {count} activations for each direction, got {len(functions)}")
    if clip is None:
        return own
    return [partial(lambda f, x: f(ops.clamp(x, -clip, clip)), function) for function in own]


def _weights(
    x: Value, w: Value, r: Value, b: Value | None, gates: int, direction: str, hidden: int | None
) -> list[ops.Weights]:
    if x.rank != 3 or r.rank != 3:
        raise ModelError(f"X and R must have rank 3, got {x.type} and {r.type}")
    count = one_of("direction", direction, forward=1, reverse=1, bidirectional=2)
    width = r.shape[2] if hidden is None else hidden
    _check_shape("W", w, count, gates * width, x.shape[2])
    _check_shape("R", r, count, gates * width, width)
    if b is not None:
        _check_shape("B", b, count, 2 * gates * width)

    def weights(k: int) -> ops.Weights:
        first, second = (None, None) if b is None else ops.split(_of_direction(b, k), 0, 2)
        return ops.Weights(_of_direction(w, k), _of_direction(r, k), first, second)

    return list(map(weights, range(count)))


def _run(
    cells: list[Cell],
    x: Value,
    r: Value,
    initial: list[Value | None],
    lengths: Value | None,
    direction: str,
    layout: int,
    given: Sequence[Value] = (),  # What each cell reads, if not `x`.
) -> tuple[Value, ...]:
    def relaid(v: Value) -> Value:
        return ops.swap_axes(v, 0, 1) if layout else v

    steps = ops.widened(relaid(x))
    shape = len(cells), steps.shape[1], r.shape[2]
    states = [ops.full(shape, 0, x.dtype) if v is None else relaid(v) for v in initial]
    for state in states:
        _check_shape("an initial state", state, *shape)
    states = [ops.view(state, shape, lambda *index: index) for state in states]
    if lengths is not None:
        _check_shape("sequence_lens", lengths, shape[1])
        lengths = ops.bounded(ops.reshape(lengths, shape[1:2]), steps.shape[0] + 1, wrap=False)
    outputs, finals = [], []
    for k, cell in enumerate(cells):
        first = [_of_direction(state, k) for state in states]
        own = given[k] if given else steps
        output, last = ops.recur(cell, own, first, k == 1 or direction == "reverse", lengths)
        if lengths is not None:  # ONNX Runtime gives an empty row zeros, not its initial state.
            last = [ops.where(ops.unsqueeze(lengths, 1) > 0, v, 0) for v in last]
        outputs.append(output)
        finals.append(last)
    y = ops.move_axis(ops.stack(outputs, 1), 2, 0) if layout else ops.stack(outputs, 1)
    results = y, *(relaid(ops.stack(parts, 0)) for parts in zip(*finals, strict=True))
    return tuple(ops.cast(result, x.dtype) for result in results)


def _of_direction(x: Value, k: int) -> Value:
    return ops.widened(ops.select(x, 0, k))


def _check_shape(name: str, x: Value, *shape: Size) -> None:
    message = f"{name} must have the shape {list(shape)}, got {list(x.shape)}"
    ops.require_equal(x.rank, len(shape), message)
    for own, wanted in zip(x.shape, shape, strict=True):
        ops.require_equal(own, wanted, message)
