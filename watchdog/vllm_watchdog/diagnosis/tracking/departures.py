"""Forgets engines that have left a server which goes on without them."""

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking.exits import fatal_exits, only_whole_engines_left
from vllm_watchdog.diagnosis.tracking.failures import without_failures
from vllm_watchdog.diagnosis.tracking.startup import start_over
from vllm_watchdog.plumbing.frozen import replace

GOES_ON_SECONDS = 10.0
GOES_ON_WITH_NO_PORT_SECONDS = 60.0  # nothing else tells that from a slow shutdown


def forget_departures(state: FoldState) -> FoldState:
    exits = state.exits()
    if not exits or state.now - exits[-1][1].at < GOES_ON_SECONDS or not only_whole_engines_left(state):
        return state
    left_at = exits[-1][1].at
    if _has_been_replaced(state, left_at):
        return start_over(without_failures(_without_the_dead(state)))
    if fatal_exits(state) or state.failed_at is not None or state.is_stop_announced:
        return state
    if _others_serve_on(state, left_at):
        gone = {member.engine for member, _ in exits if member.role is Role.ENGINE and member.engine is not None}
        story = replace(state.story, stop_requested=False)
        return replace(
            _without_the_dead(state), departed_engines=state.departed_engines | gone, story=story, stop_at=None
        )
    has_none_of_them = all(each.met_at >= left_at for each in state.living(Role.ENGINE))
    has_lost_its_engines = has_none_of_them and any(member.role is Role.ENGINE for member, _ in exits)
    is_script = not (state.launch.serves_http or state.launch.serves_grpc)
    script_goes_on = has_lost_its_engines and is_script and state.incident is None
    return start_over(_without_the_dead(state)) if script_goes_on else state


def _has_been_replaced(state: FoldState, left_at: float) -> bool:
    """New processes have taken over, as in a script's next LLM() or on a Ray node. That ends even a crash."""
    successors = state.living(Role.ENGINE, Role.WORKER)
    return bool(successors) and all(each.met_at >= left_at and each.is_in_its_loop for each in successors)


def _others_serve_on(state: FoldState, left_at: float) -> bool:
    if not any(each.met_at < left_at for each in state.living(Role.ENGINE)):
        return False
    gone = {member.engine_key for member, _ in state.exits()}
    if any(engine.delivered_after > left_at for key, engine in state.engines.items() if key not in gone):
        return True
    # An engine that went in the middle of its work did not leave in good order, unless the rest are seen to serve.
    if any((engine.pending_since or left_at) < left_at for key, engine in state.engines.items() if key in gone):
        return False
    if state.frontend.answered_at:
        return state.frontend.answered_at - left_at >= GOES_ON_SECONDS
    return state.now - left_at >= GOES_ON_WITH_NO_PORT_SECONDS


def _without_the_dead(state: FoldState) -> FoldState:
    members = {member.pid: member for member in state.living()}
    gone = {member.engine_key for member, _ in state.exits()}
    engines = {key: engine for key, engine in state.engines.items() if key not in gone}
    return replace(state, members=members, engines=engines)
