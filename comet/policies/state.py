"""The format of an adaptive policy's `state_dict`. Its keys are written out here, so that the classes which
hold the values can change without it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from comet.measure.curves import BOUND_GRID, Curve
from comet.measure.findings import NOISE_PARTS
from comet.policies import tuning
from comet.policies.cancellation import Cancellation
from comet.policies.estimates import Average, Estimate
from comet.policies.learned import Checks, Learned, Parameters, Reach
from comet.policies.phases import Doubting, Measuring, Phase, Settled

State = Mapping[str, Any]


def _write_average(average: Average) -> list[Any]:
    return [average.value.tolist(), average.count]


def _read_average(state: list[Any]) -> Average:
    return Average(np.array(state[0], dtype=float).reshape(NOISE_PARTS), int(state[1]))


def _write_phase(phase: Phase) -> dict[str, Any]:
    if isinstance(phase, Measuring):
        return {
            "name": "measuring",
            "exact": phase.is_exact,
            "steps": phase.steps,
            "probed": sorted(phase.probed),
        }
    if isinstance(phase, Settled):
        return {"name": "settled", "wait": phase.wait, "interval": phase.interval}
    return {"name": "doubting", "interval": phase.interval}


def _read_phase(state: State) -> Phase:
    if state["name"] == "measuring":
        return Measuring(state["exact"], state["steps"], set(state["probed"]))
    if state["name"] == "settled":
        return Settled(state["wait"], state["interval"])
    return Doubting(state["interval"])


def _write_estimate(estimate: Estimate) -> dict[str, Any]:
    return {
        "curve": [table.tolist() for table in estimate.curve],
        "cap": estimate.cap,
        "is_origin": estimate.is_source,
        "readers": sorted(estimate.consumers),
        "role": estimate.role,
        "multiple": estimate.multiple,
        "limit": min(estimate.limit, estimate.cap),
        "direct": _write_average(estimate.direct),
        "onward": _write_average(estimate.onward),
        "own": _write_average(estimate.own),
        "feeds": dict(estimate.feeds),
        "modelled": estimate.modelled,
        "probed": estimate.probed,
    }


def _read_estimate(state: State) -> Estimate:
    return Estimate(
        curve=Curve(*(np.array(table, dtype=float).reshape(BOUND_GRID.shape) for table in state["curve"])),
        cap=state["cap"],
        is_source=state["is_origin"],
        consumers=frozenset(state["readers"]),
        role=state["role"],
        multiple=state["multiple"],
        limit=state["limit"] if state["limit"] < state["cap"] else math.inf,
        direct=_read_average(state["direct"]),
        onward=_read_average(state["onward"]),
        own=_read_average(state["own"]),
        feeds=dict(state["feeds"]),
        modelled=state["modelled"],
        probed=state["probed"],
    )


def write(learned: Learned) -> dict[str, Any]:
    kappa, checks, reach, parameters = learned.cancellation, learned.checks, learned.reach, learned.parameters
    return {
        "phase": _write_phase(learned.phase),
        "measurements": learned.measurements,
        "failures": learned.failures,
        "alarmed": learned.has_alarmed,
        "sites": {name: _write_estimate(estimate) for name, estimate in learned.estimates.items()},
        "migrated": learned.is_migrated,
        "trusted": sorted(learned.trusted),
        "roles": sorted(learned.roles),
        "kappa": {
            "unit": kappa.unit,
            "tuned": kappa.tuned,
            "latest": kappa.latest,
            "history": list(kappa.history),
            "floor": kappa.floor,
            "direct": kappa.direct,
            "tilt": kappa.depth_ratio,
        },
        "checks": {
            "gain": _write_average(checks.gain),
            "first_gain": checks.first_gain,
            "surprise": checks.surprise,
            "concentration": checks.concentration,
            "biased": checks.biased,
        },
        "probes": {
            "reproduced": reach.is_reproduced,
            "stepwise": reach.is_stepwise,
            "obstacle": reach.obstacle,
            "opaque": reach.opaque,
        },
        "parameters": {
            "rounding": dict(parameters.is_rounding),
            "shares": dict(parameters.shares),
            "gains": dict(parameters.gains),
            "profiles": {role: dict(profile) for role, profile in parameters.profiles.items()},
        },
    }


def read(state: State) -> Learned:
    state = _from_version_1(state) if state["version"] == 1 else state
    kappa, checks, reach, parameters = (state[key] for key in ("kappa", "checks", "probes", "parameters"))
    return Learned(
        phase=_read_phase(state["phase"]),
        measurements=state["measurements"],
        failures=state["failures"],
        has_alarmed=state["alarmed"],
        is_migrated=state["migrated"],
        estimates={name: _read_estimate(entry) for name, entry in state["sites"].items()},
        trusted=set(state["trusted"]),
        roles=set(state["roles"]),
        cancellation=Cancellation(
            unit=kappa["unit"],
            tuned=kappa["tuned"],
            latest=kappa["latest"],
            history=list(kappa["history"]),
            floor=kappa["floor"],
            direct=kappa["direct"],
            depth_ratio=kappa["tilt"],
        ),
        checks=Checks(
            gain=_read_average(checks["gain"]),
            first_gain=checks["first_gain"],
            surprise=checks["surprise"],
            concentration=checks["concentration"],
            biased=checks["biased"],
        ),
        reach=Reach(reach["reproduced"], reach["stepwise"], reach["obstacle"], reach["opaque"]),
        parameters=Parameters(
            is_rounding=dict(parameters["rounding"]),
            shares=dict(parameters["shares"]),
            gains=dict(parameters["gains"]),
            profiles={role: dict(profile) for role, profile in parameters["profiles"].items()},
        ),
    )


def _from_version_1(old: State) -> dict[str, Any]:
    """The run starts settled, at the bounds that it had. Version 1 knew nothing of single parameters, and may
    have loosened a site on a probe that missed a reader, so the first check begins a new round of probes. A
    site that it does not know takes its starting bound meanwhile, as it did then.
    """
    new = write(Learned())
    if not old["sites"]:
        return new
    schedule, kappa = old["schedule"], old.get("cancellation", {})
    interval = max(schedule["interval"], tuning.SHORTEST_INTERVAL)
    new["phase"] = _write_phase(Settled(max(schedule["due"] - schedule["step"], 0), interval))
    new["measurements"], new["migrated"] = schedule["measured"], True
    for name, site in old["sites"].items():
        new["sites"][name] = {"is_origin": False, "readers": [], "role": name, "feeds": {}, **site}
    if reference := kappa.get("reference"):
        new["kappa"] |= {"unit": reference, "tuned": reference, "history": [kappa["recent"]]}
        new["kappa"] |= {key: kappa[key] for key in ("latest", "direct", "tilt")}
    if "checks" in old:
        (seen, count), (predicted, _) = old["checks"]
        if all(predicted):
            new["checks"]["gain"] = [np.divide(seen, predicted).tolist(), count]
        new["checks"]["concentration"] = old["agenda"]["concentration"]
    return new
