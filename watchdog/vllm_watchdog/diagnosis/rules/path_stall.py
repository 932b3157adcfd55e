"""The rules for requests that stop at a stage of their path outside the engine's steps, and their words."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.rules.rule import Rule, last_seen_faulty
from vllm_watchdog.diagnosis.stack_reading import describe
from vllm_watchdog.diagnosis.state import Case, FoldState, Holdup, Sign
from vllm_watchdog.diagnosis.tracking import allowances
from vllm_watchdog.diagnosis.tracking.failures import reported_failure
from vllm_watchdog.diagnosis.tracking.views import name, view
from vllm_watchdog.plumbing.wording import capitalised
from vllm_watchdog.verdict import Confidence, Culprit, Evidence, Finding, Kind, PathStage, Phase

_IN_THE_FRONT_END = (PathStage.FRONT_END, PathStage.TOKENIZER, PathStage.OUTPUT_HANDLER)
_PARTS = {
    PathStage.FRONT_END: "event loop",
    PathStage.TOKENIZER: "tokenizer pool",
    PathStage.INPUT_THREAD: "input thread",
    PathStage.OUTPUT_THREAD: "output thread",
}
_EFFECTS = {
    PathStage.FRONT_END: "it answers no client",
    PathStage.TOKENIZER: "requests do not reach the engine",
    PathStage.INPUT_THREAD: "new requests do not reach the scheduler",
    PathStage.OUTPUT_THREAD: "no output gets out",
}


class FrontendStall(Rule):
    """An API server answers nobody, because its event loop is blocked."""

    name = "frontend_stall"
    finds_hangs = True

    def find(self, state: FoldState) -> Case | None:
        case = _overdue(state, self.name)
        return case if case and case.finding.stage is PathStage.FRONT_END else None

    def is_over(self, case: Case, state: FoldState) -> bool:
        front_ends = state.living(Role.API)
        loops = (each.thread(PathStage.FRONT_END) for each in front_ends if each.loop_alive_at < state.found_at)
        is_one_blocked = len(front_ends) > 1 and any(loop and not loop.last.is_waiting for loop in loops)
        return state.frontend.silent_since is None and not state.frontend.is_unhealthy and not is_one_blocked

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        """The pending work is the request that a blocked loop leaves unanswered."""
        return case.finding.confidence is not Confidence.POSSIBLE


class PathStall(Rule):
    """Any other stage is held up for longer than its allowance, or a canary goes unanswered."""

    name = "path_stall"
    finds_hangs = True
    is_always_stuck = True

    def find(self, state: FoldState) -> Case | None:
        return _overdue(state, self.name)

    def is_over(self, case: Case, state: FoldState) -> bool:
        stage, culprit, since = case.finding.stage, case.finding.culprit, last_seen_faulty(state)
        if any(each.stage is stage and each.since <= since for each in state.holdups):
            return False
        members = [each for each in state.living() if culprit is None or culprit.pid == each.pid]
        own = [each for member in members for each in member.threads if each.last.stage is stage]
        if own and stage is not PathStage.SCHEDULER and all(each.last.is_waiting for each in own):
            return True
        is_heard = stage in (PathStage.OUTPUT_HANDLER, PathStage.SCHEDULER) and state.traffic.changed_at > since
        engine = culprit and culprit.engine
        delivered = (each.delivered_at for key, each in state.engines.items() if engine in (None, key))
        return is_heard or state.is_at_rest or max((state.canary.answered_at, *delivered)) > since


class DeadThread(Rule):
    """An engine goes on without its input or output thread. It needs no timeout, since vLLM never starts another."""

    name = "dead_thread"
    is_always_stuck = True

    def find(self, state: FoldState) -> Case | None:
        holdup = next((each for each in state.holdups if _is_proven(each, state)), None)
        if holdup is None:
            return None
        finding, logged = replace(_finding(holdup, state), confidence=Confidence.CERTAIN), reported_failure(state)
        if logged:
            summary, evidence = f"{finding.summary} {logged.summary}", (*logged.evidence, *finding.evidence)
            finding = replace(finding, kind=logged.kind, summary=summary, evidence=evidence, cause=logged.cause)
        elif state.case and state.case.rule == self.name:  # the log forgets a failure when tokens follow it
            return state.case
        return Case(finding=finding, rule=self.name, began_at=holdup.since)

    def is_over(self, case: Case, state: FoldState) -> bool:
        culprit = case.finding.culprit
        return not any(each.ended_thread for each in state.living() if culprit is None or culprit.pid == each.pid)


def _is_proven(holdup: Holdup, state: FoldState) -> bool:
    """Whether a thread has ended in an engine that is still in its loop, and so is neither stopping nor crashing."""
    member = holdup.member
    thread = member.ended_thread if member and holdup.lacks_its_thread else None
    if member is None or thread is None or state.held_for(holdup) < allowances.DEAD_THREAD:
        return False
    return member.is_in_its_loop and member.readings[-1].at > max(holdup.since, thread.seen_at)


def _overdue(state: FoldState, rule: str) -> Case | None:
    """The most telling holdup that can be an incident, once its own time is up or that of one which it may cause."""
    if not any(state.held_for(each) >= each.allowance for each in state.holdups):
        return None
    holdup = next(each for each in state.holdups if state.held_for(each) >= each.allowance / 2)
    return Case(finding=_finding(holdup, state), rule=rule, began_at=holdup.since)


def sentence_for(holdup: Holdup, state: FoldState) -> str:
    seconds, stage, owner = state.lasted(holdup.since), holdup.stage, _owner(holdup, state)
    if stage is None:
        return f"A canary request has had no answer for {seconds:.0f} s, and no engine is seen at work on it."
    if holdup.sign is Sign.SILENT:
        where = f"; its event loop is in {holdup.thread.frame.name}" if holdup.thread else ""
        return f"The API server has not answered for {seconds:.0f} s{where}."
    if stage is PathStage.OUTPUT_HANDLER:
        return f"The engine has sent output, but for {seconds:.0f} s the output handler of {owner} has passed none on."
    if stage is PathStage.SCHEDULER:
        return (
            f"Requests have waited for {seconds:.0f} s and nothing is delivered: {owner} is not paused, "
            "but its scheduler sleeps in _process_input_queue."
        )
    if stage is PathStage.RANKS:
        return f"{capitalised(owner)} is still inside a step, though its engine has been idle for {seconds:.0f} s."
    if holdup.thread:
        where = f"has been in {holdup.thread.frame.name} for {seconds:.0f} s"
    else:
        where = "has died" if holdup.member and holdup.member.thread(stage) else "is missing"
    return f"The {_PARTS[stage]} of {owner} {where}, so {_EFFECTS[stage]}."


def _finding(holdup: Holdup, state: FoldState) -> Finding:
    stage, thread = holdup.stage, holdup.thread
    kind = Kind.FRONTEND_STALL if stage in _IN_THE_FRONT_END else Kind.ENGINE_STALL
    is_placed = stage and (thread or holdup.sign is not Sign.SILENT)
    finding = Finding(
        kind=kind,
        phase=Phase.SERVING,
        confidence=Confidence.LIKELY if is_placed else Confidence.POSSIBLE,
        summary=sentence_for(holdup, state),
        evidence=tuple(_evidence(holdup, state)),
        cause=thread.frame.name if thread else stage or "canary",
        stage=stage,
    )
    return _blamed_on_its_process(finding, holdup, state)


def _blamed_on_its_process(finding: Finding, holdup: Holdup, state: FoldState) -> Finding:
    """Names the process, but no rank, even where that process also runs the model: the fault is outside it."""
    member, culprit = holdup.member, None
    alike = {each.member.pid for each in state.holdups if each.stage is holdup.stage and each.member}
    if member is None or len(alike) > 1:
        reason = f"{len(alike)} processes are held up alike." if alike else "No stack shows where requests stop."
    else:
        culprit = Culprit(pid=member.pid, host=state.host, engine=member.engine if member.role is Role.ENGINE else None)
        reason = "The stage at which requests stop is in this process."
    if holdup.sign is Sign.SILENT:
        only = f"It is the only API server {'whose loop is blocked' if holdup.thread else 'in sight'}."
        return with_blame(finding, culprit, "api_stacks", only if culprit else reason)
    return with_blame(finding, culprit, "request_path", reason)


def _owner(holdup: Holdup, state: FoldState) -> str:
    member = holdup.member
    if member is None:
        return "an API server" if holdup.stage in _IN_THE_FRONT_END else "an engine"
    if member.role is Role.ENGINE:
        return f"engine {member.engine}" if len(state.engines) > 1 and member.engine is not None else "the engine"
    is_one_of_several = member.role is Role.API and len(state.living(Role.API)) > 1
    return f"API server {member.pid}" if is_one_of_several else name(view(member, state))


def _evidence(holdup: Holdup, state: FoldState) -> list[Evidence]:
    found, pid, thread = [], holdup.member.pid if holdup.member else None, holdup.thread
    if thread:
        found.append(Evidence("stack", f"Thread {thread.name} of process {pid} is in {describe(thread.frame)}"))
    elif holdup.lacks_its_thread and holdup.stage:
        found.append(Evidence("stack", f"Process {pid} is still in its loop, and has no {_PARTS[holdup.stage]}"))
    elif holdup.stage and holdup.sign is not Sign.SILENT:
        found += gauges(state, tuple(state.engines), holdup)
    if holdup.sign is Sign.SILENT:
        seconds = state.lasted(holdup.since)
        found.append(Evidence("http", f"Every request for /metrics has timed out for {seconds:.0f} s"))
    if state.canary.waiting_since is not None:
        found.append(Evidence("http", f"A canary has had no answer for {state.now - state.canary.waiting_since:.0f} s"))
    return found


def gauges(state: FoldState, keys: tuple[int, ...], holdup: Holdup) -> list[Evidence]:
    return [
        Evidence(
            "metrics",
            f"Engine {key}: {metrics.running:.0f} running and {metrics.waiting:.0f} waiting at its last step; "
            f"token counters and cache usage flat for {state.lasted(holdup.since):.0f} s",
        )
        for key in keys[:4]
        if (metrics := state.engines[key].metrics)
    ]
