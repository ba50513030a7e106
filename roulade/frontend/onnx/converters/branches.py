"""If.

Exporters write checks of rank and extent as branches, of which only one makes sense for given
inputs. So a branch that cannot be compiled is an error only if it may be the one that runs.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from .... import ops
from ....errors import ModelError, RouladeError, UnsupportedError
from ....ir import Graph, If, Require, Size, Value, building, emit
from ....ir.graph import inline
from ....ops.flow import check_branches, choose, sizes_from_now
from ..importer import Body, MalformedError
from ..partial_evaluation import array_of, can_decide, current, decide, known_size
from ..registry import Condition, Item, converts
from ..sequences import AsFlag, Form, form_of, pack, unpack


@dataclass
class Branch:
    """A body that was converted into a graph of its own, or the reason why it could not be."""

    graph: Graph
    results: list[Item]
    error: RouladeError | None = None

    @classmethod
    def attempt(cls, body: Body) -> "Branch":
        with building(Graph()) as graph:
            try:
                results = body()
            except MalformedError:
                raise
            except (ModelError, UnsupportedError) as error:
                return cls(graph, [], error)
        return cls(graph, results)

    def inline(self) -> tuple[Item, ...]:
        if self.error:
            raise self.error
        inline(self.graph)
        return tuple(self.results)


@converts("If")
def if_(condition: Condition, *, then_branch: Body, else_branch: Body) -> tuple[Item, ...]:
    if condition.dtype != "bool":
        raise ModelError(f"a condition must be bool, got {condition.dtype}")
    condition = ops.reshape(condition, ())
    truth, question = known_size(condition), "which branch runs"
    if truth is not None and (isinstance(truth, int) or truth in current().decisions):
        return tuple((then_branch if decide(truth, question) else else_branch)())
    is_inner = sizes_from_now()
    yes, no = Branch.attempt(then_branch), Branch.attempt(else_branch)
    outcome = yes.error or no.error or _give_alike(yes, no, is_inner)
    if isinstance(outcome, list) and AsFlag() not in outcome:
        return tuple(unpack(outcome, choose(condition, yes.graph, no.graph)))
    if truth is not None and can_decide(truth):
        return (yes if decide(truth, question) else no).inline()
    if isinstance(outcome, ModelError) and bool(yes.error) != bool(no.error):
        refuse_if(condition if yes.error else ~condition, f"this branch cannot run: {outcome}")
        return (no if yes.error else yes).inline()
    if not (yes.error or no.error):
        with suppress(UnsupportedError):
            return (yes if array_of(condition) else no).inline()
    if isinstance(outcome, RouladeError):
        raise outcome
    # A flag loses its rank, so it is the last resort.
    return tuple(unpack(outcome, choose(condition, yes.graph, no.graph)))


def refuse_if(condition: Value, message: str) -> None:
    """Ends the call with an InputError if a bool scalar is true."""
    with building(Graph()) as refusal:
        emit(Require(-1, message), [])
    emit(If(), [condition], [refusal, Graph()])


def _give_alike(
    yes: Branch, no: Branch, is_inner: Callable[[Size], bool]
) -> list[Form] | RouladeError:
    """Gives both graphs outputs of the same forms, or says why one node cannot stand for both."""
    if len(yes.results) != len(no.results):
        raise MalformedError("its branches give different numbers of results")
    try:
        forms = [form_of(pair, is_inner) for pair in zip(yes.results, no.results, strict=True)]
        for branch in yes, no:
            with building(branch.graph):
                branch.graph.outputs = pack(forms, branch.results)
        check_branches(yes.graph, no.graph)
    except RouladeError as error:
        return error
    return forms
