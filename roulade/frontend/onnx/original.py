"""An ONNX model, as ONNX Runtime runs it."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from roulade_runtime.model import Model

from ...errors import InputError
from ..original import Differing, Fact, Feeds, Jitter, Results, Run, run_each
from ..source import Call, check_names
from .files import read_model, tensors_in
from .inputs import declared_inputs, feeds_of
from .state import Bound, first_values

# Later versions only add types that Roulade lacks, and ONNX Runtime refuses one it has not met.
_IR_VERSION = 10
_FLOATS = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE
_SMALL_BYTES = 1 << 18
_SETTING = 8  # A tensor of so few elements may hold scales or bounds, from which shapes follow.


class OnnxOriginal:
    engine = "ONNX Runtime"
    may_crash, may_hide_state = True, False

    def __init__(
        self,
        model: ModelProto | Path,
        call: Call | None,
        constants: Mapping[str, Any],
        state: Mapping[str, Any],
    ) -> None:
        self.state: Mapping[str, Any] = {name: Bound(*x) for name, x in state.items()}
        self.model, self.call = read_model(model) if isinstance(model, Path) else model, call
        self.inputs = declared_inputs(self.model.graph)
        check_names("constants", constants, "inputs", self.inputs)
        self.constants: Feeds = {k: self.inputs[k].array(x) for k, x in constants.items()}

    @cached_property
    def example(self) -> Feeds | None:
        if self.call is None:
            return None
        fed = {k: x for k, x in self.inputs.items() if k not in {**self.constants, **self.state}}
        return {name: fed[name].array(x) for name, x in feeds_of(fed, self.call).items()}

    def run(self, calls: Iterable[Feeds], jitter: Jitter | None = None, seed: int = 0) -> Run:
        if jitter is None:
            return self._in_a_row(lambda feeds: self._call(self._session, feeds), calls)
        model = _copy(self.model)
        for tensor in tensors_in(model):
            if tensor.data_type in _FLOATS and math.prod(tensor.dims) > _SETTING:
                moved = jitter(numpy_helper.to_array(tensor))
                tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
        moved_calls = ({name: jitter(x) for name, x in feeds.items()} for feeds in calls)
        return self._in_a_row(partial(self._call, _session_of(model)), moved_calls)

    def second_opinion(self, calls: list[Feeds]) -> Run:
        """ONNX's own evaluator loops in Python, so it is asked only about small models."""
        fed = sum(x.nbytes for feeds in calls for x in feeds.values())
        if self.model.ByteSize() + fed > _SMALL_BYTES:
            return Run()
        from onnx.reference import ReferenceEvaluator

        def call(feeds: Feeds) -> Results:
            evaluator = ReferenceEvaluator(self.model)
            results = map(np.asarray, evaluator.run(None, {**self.constants, **feeds}))
            return dict(zip(evaluator.output_names, results, strict=True))

        with warnings.catch_warnings(action="ignore"):
            return self._in_a_row(call, calls)

    def run_library(self, model: Model, calls: Iterable[Feeds]) -> Run:
        def call(feeds: Feeds) -> Results:
            # The example may hold inputs that were compiled in as constants.
            return model.run({name: x for name, x in feeds.items() if name in model.input_names})

        return run_each(call, calls)

    def facts(self) -> Iterator[Fact]:
        return (fact for _, fact in self._facts())

    def first_changed(self, calls: list[Feeds], is_new: Callable[[Fact], bool]) -> str | None:
        return next((_name(node) for node, fact in self._facts() if is_new(fact)), None)

    def first_miscompiled(self, calls: list[Feeds], differing: Differing) -> str | None:
        """Compiles the model once, with the result of every node among its outputs."""
        makers = {name: node for node in self.model.graph.node for name in node.output if name}
        calls = [{**first_values(self.state, self.inputs, feeds), **feeds} for feeds in calls]
        results = self._call(_session_of(self._giving(makers)), calls[0])
        tensors = [name for name, x in results.items() if isinstance(x, np.ndarray)]
        whole = [{**self.constants, **feeds} for feeds in calls]
        wrong = set(differing(self._giving(tensors), (), whole[0], list(whole)))
        return next((_name(node) for name, node in makers.items() if name in wrong), None)

    @cached_property
    def _session(self) -> Any:
        return _session_of(self.model)

    def _in_a_row(self, call: Callable[[Feeds], Results], calls: Iterable[Feeds]) -> Run:
        """Feeds each call the state that the one before has left."""
        state, leaving = dict[str, Any](), {x.output for x in self.state.values()}

        def with_state(feeds: Feeds) -> Results:
            state.update(state or first_values(self.state, self.inputs, feeds))
            results = call({**state, **feeds})
            state.update({k: results[y] for k, (y, _) in self.state.items() if y and k in state})
            return {name: x for name, x in results.items() if name not in leaving}

        return run_each(with_state, calls)

    def _call(self, session: Any, feeds: Feeds) -> Results:
        given = {**self.constants, **feeds}
        needed = [name for name, x in self.inputs.items() if not x.has_default]
        if not set(needed) <= given.keys() <= self.inputs.keys():
            hint = "if it was compiled with constants=, give that again"
            raise InputError(f"the model takes {needed}, but the library {list(feeds)}: {hint}")
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, given), strict=True))

    def _giving(self, names: Iterable[str]) -> ModelProto:
        model, declared = _copy(self.model), {x.name: x for x in self.model.graph.output}
        del model.graph.output[:]
        model.graph.output.extend(declared.get(x) or ValueInfoProto(name=x) for x in names)
        return model

    def _facts(self) -> Iterator[tuple[NodeProto, Fact]]:
        """A weight belongs to the first node that reads it."""
        unread = {tensor.name: tensor for tensor in self.model.graph.initializer}
        functions = {(x.domain, x.name): x for x in self.model.functions}
        for node in self.model.graph.node:
            weights = [unread.pop(name) for name in _read_by(node) if name in unread]
            body = functions.get((node.domain, node.op_type), NodeProto())
            data = (x.raw_data or x.SerializeToString() for x in weights)
            yield node, Fact.of("nodes", node.SerializeToString(), body.SerializeToString(), *data)


def _session_of(model: ModelProto) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # Its errors come as exceptions too.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1  # Its threads would spin beside the library's.
    # Of two messages end to end, the second one's fields win.
    version = ModelProto(ir_version=min(model.ir_version, _IR_VERSION))
    data = model.SerializeToString() + version.SerializeToString()
    return onnxruntime.InferenceSession(data, settings, ["CPUExecutionProvider"])


def _read_by(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def _name(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def _copy(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy
