"""The passes from a trace to a plan: derivation, aliases, merging (buffers.py) and last use."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from comet.codec.layout import is_dense
from comet.codec.statistics import line_shape
from comet.planning.buffers import lay_out
from comet.planning.plan import Action, Derive, Encode, Plan, Step
from comet.planning.trace import Kind, Save, Trace, consumer
from comet.rules.requirements import Values
from comet.rules.table import DERIVABLE, SMOOTH


def derivation(save: Save, origin: Save) -> Save | None:
    """If `save` can be computed again from `origin`, the save of the origin that then stands in for it."""
    own, other, derivable = save.consumer, origin.consumer, DERIVABLE.get(save.producer)
    if own is None or other is None or derivable is None or own.strided or own.dtype != other.dtype:
        return None
    required, (shape, strides, _) = own.requirement, origin.view
    if not (isinstance(required, Values) and isinstance(other.requirement, Values)):
        return None
    if derivable.formula.endswith("norm"):
        lines = line_shape(shape, strides, per_sample=derivable.formula == "group norm")
        fits = required == SMOOTH and save.view[:2] == (shape, strides) and lines is not None
    else:
        layer = required.terminal and required.linear
        fits = layer and is_dense(shape, strides) and save.view.end <= origin.view.size
    if not fits:
        return None
    stand_in = consumer(own.name, own.dtype, derivable.requirement, False)
    return origin._replace(number=save.number, place=save.place, consumer=stand_in)


def find_derivations(trace: Trace) -> dict[int, Save]:
    """The stand-in of each derived save. A tensor with a second consumer, or a derived origin, is stored."""
    sharing = Counter(save.storage for save in trace)
    stand_ins: dict[int, Save] = {}
    for save in trace:
        if (
            save.origin is None
            or save.origin in stand_ins
            or save.last_use is None
            or sharing[save.storage] > 1
        ):
            continue
        origin = trace[save.origin]
        at_hand = origin.last_use is None or origin.last_use >= save.last_use
        if at_hand and (stand_in := derivation(save, origin)):
            stand_ins[save.number] = stand_in
    return stand_ins


def group_aliases(trace: Trace, stand_ins: Mapping[int, Save]) -> list[list[Save]]:
    """The saves of each storage that the forward pass lets go of."""
    groups: dict[int, list[Save]] = defaultdict(list)
    for save in (stand_ins.get(save.number, save) for save in trace):
        if save.last_use is not None:
            groups[save.storage].append(save)
    return list(groups.values())


def schedule(trace: Trace) -> dict[int, list[Action]]:
    """The actions, by the save at which they run: each as soon as the pass has let go of its tensors."""
    stand_ins = find_derivations(trace)
    due: dict[int, list[Action]] = defaultdict(list)
    for save in (trace[number] for number in stand_ins):
        assert save.last_use is not None and save.origin is not None
        due[min(save.last_use, len(trace))].append(Derive(save.number, save.origin))
    for members in group_aliases(trace, stand_ins):
        guard = tuple([(save.number, save.consumer) for save in members if save.consumer])
        views = tuple([save.view for save in members])
        encode = Encode(guard, views, lay_out(tuple([found for _, found in guard]), views))
        due[min(max([save.last_use or 0 for save in members]), len(trace))].append(encode)
    return due


def make_plan(trace: Trace) -> Plan:
    due = schedule(trace)
    actions = [action for actions in due.values() for action in actions]
    derived = {action.number for action in actions if isinstance(action, Derive)}
    leads = {a.guard[buffer.lead][0] for a in actions if isinstance(a, Encode) for buffer in a.buffers}
    roots = {route.start: save.number for save in trace for route in save.routes}  # with the last use
    steps, prefix = [], 0
    for save in trace:
        number, own = save.number, tuple(due.get(save.number, ()))
        is_named = number in leads or number in derived or save.kind is Kind.CAST
        module = save.place[0].rpartition(".>")[2] if is_named else None
        flags = save.storage == number, number in roots, number in derived, save.made_here
        spent = tuple(
            {route.start for route in save.routes if route.start >= 0 and roots[route.start] == number}
        )
        steps.append(
            Step(save.kind, save.place, save.caller, module, *flags, save.routes, spent, own, prefix)
        )
        guards = [action.guard if isinstance(action, Encode) else action.number for action in own]
        prefix = hash((prefix, save.kind.value, save.place, save.caller, save.routes, *guards))
    last = tuple(due.get(len(trace), ()))
    steps.append(Step(None, ("", 0), (), None, False, False, False, False, (), (), last, prefix))
    return Plan(tuple(trace), tuple(steps))
