"""The passes from a trace to a plan: aliases, the order of derivations, merging (buffers.py) and last use."""

from collections import defaultdict

from comet.planning.buffers import lay_out
from comet.planning.plan import Action, Approve, Derive, Encode, Plan, Step
from comet.planning.sites import CALLS
from comet.planning.trace import Kind, Save, Trace


def group_aliases(trace: Trace) -> list[list[Save]]:
    """The saves of each storage that the forward pass lets go of."""
    groups: dict[int, list[Save]] = defaultdict(list)
    for save in trace:
        if save.last_use is not None:
            groups[save.storage].append(save)
    return list(groups.values())


def schedule(trace: Trace) -> dict[int, list[Action]]:
    """The actions, by the save at which they run. A storage is dropped or encoded as soon as the pass has let
    go of it, but not before all that is derived from it, which is checked against its exact values.
    """
    derived: dict[int, list[Action]] = defaultdict(list)
    encoded: dict[int, list[Action]] = defaultdict(list)
    needed_until: dict[int, int] = defaultdict(int)
    for members in reversed(group_aliases(trace)):
        first, guard = members[0], tuple([(save.number, save.consumer) for save in members if save.consumer])
        when = min(max([max(save.last_use or 0, needed_until[save.number]) for save in members]), len(trace))
        if first.approved_at is not None:
            derived[first.approved_at].append(Approve(first.number))
        for origin in first.origins:
            needed_until[origin] = max(
                needed_until[origin], when if first.approved_at is None else first.approved_at
            )
        if first.is_derived:
            derived[when].append(Derive(guard, first.origins, first.is_new))
            continue
        views = tuple([save.view for save in members])
        buffers = lay_out(tuple([found for _, found in guard]), views)
        encoded[when].insert(0, Encode(guard, views, buffers, first.is_new))
    return {when: derived[when] + encoded[when] for when in sorted({*derived, *encoded})}


def make_plan(trace: Trace) -> Plan:
    due = schedule(trace)
    actions = [action for actions in due.values() for action in actions]
    leads = {a.guard[buffer.lead][0] for a in actions if isinstance(a, Encode) for buffer in a.buffers}
    roots = {route.start: save.number for save in trace for route in save.routes}  # with the last use
    offered = {
        origin for save in trace if save.formula and save.formula.has_offers for origin in save.origins
    }
    steps, prefix = [], 0
    for save in trace:
        number, own = save.number, tuple(due.get(save.number, ()))
        is_named = number in leads or save.formula is not None or save.kind is Kind.CAST
        module = save.place[0].rpartition(CALLS)[2] if is_named else None
        flags = save.storage == number, number in roots, save.formula, number in offered, save.made_here
        spent = tuple(
            {route.start for route in save.routes if route.start >= 0 and roots[route.start] == number}
        )
        steps.append(
            Step(save.kind, save.place, save.caller, module, *flags, save.routes, spent, own, prefix)
        )
        guards = [(type(a), a.number if isinstance(a, Approve) else a.guard) for a in own]
        prefix = hash((prefix, save.kind.value, save.place, save.caller, save.routes, *guards))
    last = tuple(due.get(len(trace), ()))
    steps.append(Step(None, ("", 0), (), None, False, False, None, False, False, (), (), last, prefix))
    return Plan(tuple(trace), tuple(steps))
