"""The verdict on a finished log, where the way it ends is evidence too."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.from_log.cause import advice_on, root_cause, worst_xid
from vllm_watchdog.diagnosis.from_log.story import LogStory, absorb
from vllm_watchdog.knowledge.advice import advice_for
from vllm_watchdog.knowledge.line_roles import LineRole
from vllm_watchdog.knowledge.names import Group, Note, SignatureId
from vllm_watchdog.knowledge.stages import Stage, hang_kind, words_for
from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.logs.times import elapsed
from vllm_watchdog.verdict import (
    HANG_KINDS,
    Confidence,
    Finding,
    Incident,
    Kind,
    Phase,
    ProcessVerdict,
    Stance,
    State,
    Testimony,
    Verdict,
)

_STANDSTILL_REPORTS = 3
_STANDSTILL_SECONDS = 60
_WAITS_FOR_LIKELY = 3
_NO_STACKS = Testimony(
    "log_ending", Stance.ABSTAINS, "The log shows that progress stopped, but not what each rank was doing."
)
_FIRST_LINES = (SignatureId.SERVER_VERSION, SignatureId.ARGUMENTS)  # with these a life of the server begins


@dataclass(frozen=True, slots=True)
class LoggedLives:
    """A log can hold several lives of the server."""

    last: LogStory
    earlier: LogStory | None = None  # the latest before it that failed

    @property
    def reported(self) -> LogStory:
        """The last life that failed, or else the last."""
        return self.earlier if self.earlier and not _has_failed(self.last) else self.last


def _has_failed(story: LogStory) -> bool:
    return bool(story.fatal or _stall(story))


def judge_log(events: Iterable[LogEvent]) -> Verdict:
    return judge_lives(read_lives(events))


def read_lives(events: Iterable[LogEvent]) -> LoggedLives:
    story = LogStory()
    earlier: LogStory | None = None
    sources: set[str] = set()
    for event in events:
        if not event.is_understood:
            continue
        if event.signature in _FIRST_LINES:
            over = story.fatal or story.ready or story.stop_requested
            if over and (event.source in sources or story.stop_requested or not story.stage):
                earlier = story if _has_failed(story) else earlier
                story, sources = LogStory(recognised=True), set()
        elif event.role is not LineRole.FACT:
            sources.add(event.source)
        story = absorb(story, (event,))
    return LoggedLives(story, earlier)


def judge_lives(lives: LoggedLives) -> Verdict:
    verdict = _judge(lives.reported)
    if lives.reported is lives.last:
        return verdict
    return replace(verdict, summary=f"{verdict.summary} vLLM was started again afterwards.")


def _judge(story: LogStory) -> Verdict:
    if not story.recognised:
        return Verdict(
            state=State.UNKNOWN,
            summary="This text has no trace of vLLM or its libraries. Pass the server's output, stdout and stderr.",
        )
    processes = tuple(
        ProcessVerdict(pid=process.pid, role=Role.WORKER, rank=process.rank, host=process.host)
        for process in sorted(story.rank_map.processes, key=lambda process: process.rank)
    )
    finding = root_cause(story, complete=True) or _by_its_ending(story)
    if finding is None:
        state, summary = _without_fault(story)
        return Verdict(state=state, summary=summary, processes=processes)
    parts = {part.name: getattr(finding, part.name) for part in fields(finding)}
    if finding.kind is Kind.ENGINE_STALL:
        parts["advice"] = ("A log has no stacks: while it hangs, take them with vllm-watchdog dump.", *finding.advice)
    return Verdict(
        state=State.STALLED if finding.kind in HANG_KINDS else State.CRASHED,
        summary=finding.summary,
        processes=processes,
        incident=Incident(id=f"log-{finding.digest()}", fingerprint=finding.digest(), **parts),
    )


def _by_its_ending(story: LogStory) -> Finding | None:
    if _loaded_follower(story):
        return None
    return next((replace(finding, rule=rule) for rule, find in _ENDINGS if (finding := find(story))), None)


def _loaded_follower(story: LogStory) -> bool:
    """A node of workers alone. Once it has its weights, the head may print every further milestone."""
    loaded = story.stage in (Stage.COMPILE, Stage.WARMUP, Stage.SERVE)
    waits = any(warning.signature != SignatureId.BROADCAST_WAIT for warning in story.warnings)
    return story.rank_map.headless and not story.engine_seen and loaded and not waits


def _without_fault(story: LogStory) -> tuple[State, str]:
    if story.stop_requested:
        return State.STOPPED, "No fault: vLLM was asked to stop."
    if story.asleep:
        return State.SLEEPING, "No fault: vLLM was put to sleep."
    if story.standstill:
        return State.SUSPECT, "The last report shows requests but no tokens, too briefly to tell from a long prefill."
    if story.batch and story.batch.number(Group.PERCENT) != 100:
        return State.SUSPECT, "The log ends in the middle of a batch. If it does not grow, run vllm-watchdog dump."
    if story.stats and (story.stats.number(Group.RUNNING) or story.stats.number(Group.WAITING)):
        return State.SERVING, "No fault: vLLM is serving when the log ends."
    if _loaded_follower(story):
        return State.IDLE, "No fault on this headless node. A hang would show only in the head node's log: pass it too."
    if story.ready and story.request_failed:
        return State.IDLE, "No fault in the engine: the log shows only the errors of single requests."
    if story.ready or story.stage is Stage.SERVE:
        return State.IDLE, "No fault: vLLM started, and the log shows no work left undone."
    return State.UNKNOWN, "The log shows neither a fault nor a running server. Pass more of it, from its start."


def _stall(story: LogStory) -> Finding | None:
    is_starting = story.stage is not None and not story.ready
    if is_starting:
        return None
    still = story.standstill if _stood_still(story) else None
    warnings = [warning for warning in story.warnings if still or _enough_alone(warning, story)]
    if not still and not warnings:
        return None
    lead = min(warnings, key=lambda one: one.kind is Kind.ENGINE_STALL, default=None)
    kind = _kind_of_stall(still, lead)
    what = lead.title if lead else "Requests are pending but no tokens are produced"
    signs = sorted([*warnings, *filter(None, [still])], key=lambda event: (event.time or 0, event.line))
    return Finding(
        kind=kind,
        phase=Phase.SERVING if story.ready else None,
        confidence=Confidence.LIKELY if sum(sign.count for sign in signs) > 1 else Confidence.POSSIBLE,
        summary=f"{what}, and the log shows no progress afterwards. It does not say which rank is at fault.",
        evidence=tuple(sign.evidence() for sign in signs),
        advice=advice_on(story, lead, kind) if lead else advice_for(kind),
        cause=lead.signature if lead else "standstill",
        culprit_reason=_NO_STACKS.reason,
        witnesses=(_NO_STACKS,),
    )


def _stood_still(story: LogStory) -> bool:
    """Whether the reports of pending work and no tokens are too many, or too old, for a long prefill."""
    still = story.standstill
    if still is None:
        return False
    # V1 reports a standstill once and then goes quiet.
    ended = story.interrupted.time if story.interrupted else story.time
    lasted = still.time is not None and ended is not None and elapsed(still.time, ended) >= _STANDSTILL_SECONDS
    return still.count >= _STANDSTILL_REPORTS or lasted or bool(story.warnings)


def _kind_of_stall(still: LogEvent | None, warning: LogEvent | None) -> Kind:
    only_transfers_are_pending = still and still.number(Group.DEFERRED) and not still.number(Group.RUNNING)
    if only_transfers_are_pending:
        return Kind.KV_TRANSFER_STALL
    return warning.kind if warning and warning.kind else Kind.ENGINE_STALL


def _enough_alone(warning: LogEvent, story: LogStory) -> bool:
    if warning.signature != SignatureId.BROADCAST_WAIT:
        # One failed transfer or one slow callback is routine.
        return warning.kind is not Kind.KV_TRANSFER_STALL and (
            warning.kind is not Kind.FRONTEND_STALL or warning.count > 1
        )
    if "Worker" in warning.speaker.name:
        # In some versions idle workers print it too.
        return bool(story.stats and story.stats.number(Group.RUNNING))
    if warning.time is None or story.time is None or story.stop_requested:
        return True
    # It repeats for as long as the wait lasts.
    return elapsed(warning.time, story.time) <= (warning.count + 2) * (
        warning.number(Group.SECONDS) or _STANDSTILL_SECONDS
    )


def _lone_clue(story: LogStory) -> Finding | None:
    """In an excerpt, or at the end of a start that got no further, an error that nothing outlived is the fault."""
    clues = [clue for clue in story.clues if clue.signature or story.stage or Note.FOREIGN not in clue.fields]
    if story.ready or story.stop_requested or story.stage is Stage.SERVE or not clues:
        return None
    clue = worst_xid(min(clues, key=lambda event: (not event.signature, event.vague)), clues)
    if story.warnings and not clue.signature:
        return None
    finding = root_cause(replace(story, fatal=(replace(clue, role=LineRole.CAUSE),), clues=()), complete=True)
    return finding and replace(finding, confidence=Confidence.POSSIBLE)


def _unfinished_start(story: LogStory) -> Finding | None:
    if story.ready or story.stage is None or story.last_milestone is None:
        return None
    if story.stage is Stage.SERVE and not story.warnings:
        return None  # a script or a headless node prints nothing more
    kind = hang_kind(story.stage)
    waits = sum(warning.count for warning in story.warnings)
    telling = next((warning for warning in story.warnings if warning.kind is kind and warning.advice), None)
    interrupted = story.interrupted
    ending = "It was then stopped from outside." if interrupted else "A log that was cut here would look the same."
    return Finding(
        kind=kind,
        phase=Phase.STARTUP,
        confidence=Confidence.LIKELY if waits >= _WAITS_FOR_LIKELY else Confidence.POSSIBLE,
        summary=f"vLLM got no further than {words_for(story.stage)}. {ending}",
        evidence=(story.last_milestone, *(sign.evidence() for sign in filter(None, (*story.warnings, interrupted)))),
        advice=advice_on(story, telling, kind) if telling else advice_for(kind),
        cause=story.stage,
        culprit_reason=_NO_STACKS.reason,
        witnesses=(_NO_STACKS,),
    )


# With no logged failure, the first of these rules that finds a fault decides.
_ENDINGS = (("log_standstill", _stall), ("lone_error", _lone_clue), ("unfinished_start", _unfinished_start))
