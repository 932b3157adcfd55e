"""Asks every witness. The first to name a process that no other clears gives the culprit."""

from collections.abc import Callable
from dataclasses import replace

from vllm_watchdog.diagnosis.blame.accelerators import cleared_hosts, host_work, idle_device, side_of
from vllm_watchdog.diagnosis.blame.flight_recorder import flight_recorder
from vllm_watchdog.diagnosis.blame.scene import Scene
from vllm_watchdog.diagnosis.blame.stacks import collective_waits, engine_stack, rank_stacks
from vllm_watchdog.diagnosis.blame.wording import described, nothing_advances
from vllm_watchdog.diagnosis.reasons import Statement
from vllm_watchdog.diagnosis.tracking.views import culprit_of
from vllm_watchdog.verdict import Confidence, Finding, Side, Stance

# Their names are public, in `incident.witnesses`.
WITNESSES: dict[str, Callable[[Scene], Statement]] = {
    "engine_stack": engine_stack,
    "rank_stacks": rank_stacks,
    "host_work": host_work,
    "idle_device": idle_device,
    "collective_waits": collective_waits,
    "cleared_hosts": cleared_hosts,
    "flight_recorder": flight_recorder,
}


def find_blame(hang: Finding, scene: Scene, seconds: float | None) -> Finding:
    """Adds to a hang its culprit, its side and where each process stands. A dump gives no `seconds`."""
    heard = {name: witness(scene) for name, witness in WITNESSES.items()}
    cleared = {process for each in heard.values() if each.stance is Stance.CLEARS for process in each.processes}
    naming = [each for each in heard.values() if each.culprit and each.culprit not in cleared]
    decisive = next((each for each in naming if each.is_enough_alone), None)
    # A witness that brings its own evidence does not go by the culprit's stack, which may be anywhere.
    named = decisive.culprit if decisive and not decisive.evidence else None
    by_its_stack = next((each for each in (*scene.ranks, *scene.engines) if culprit_of(each) == named), None)
    is_the_engine = decisive is heard["engine_stack"] and scene.is_on_accelerators
    side = Side.HOST if is_the_engine else side_of(scene)
    hang = described(replace(hang, side=side), scene, by_its_stack, seconds)
    asides = tuple(item for each in heard.values() if each is not decisive for item in each.evidence)
    witnesses = tuple(statement.testimony(name) for name, statement in heard.items())
    hang = replace(hang, evidence=(*hang.evidence, *asides), witnesses=witnesses)
    if decisive is None:
        return replace(hang, culprit_reason=heard["rank_stacks"].reason)
    if decisive.evidence:
        summary = f"{nothing_advances(seconds)}. {decisive.reason}"
        hang = replace(hang, summary=summary, evidence=(*decisive.evidence, *hang.evidence))
    # Two witnesses that read the same stack confirm nothing.
    agreeing = [each for each in naming if each.processes == decisive.processes]
    is_confirmed = len(agreeing) > 1 and any(
        each in (heard["idle_device"], heard["flight_recorder"]) for each in agreeing
    )
    return replace(
        hang,
        culprit=decisive.culprit,
        culprit_reason=decisive.reason,
        confidence=Confidence.CERTAIN if is_confirmed else hang.confidence,
    )
