"""Picks the root cause among a log's fatal events."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_watchdog.diagnosis.from_log.blame import DEVICE_KINDS, WAITING_KINDS, deciding_witness, victim
from vllm_watchdog.diagnosis.from_log.story import LogStory
from vllm_watchdog.diagnosis.from_log.wording import dated, evidence_for, hints_in, summary_of
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.knowledge.names import Group, LineRole, Note, hang_kind
from vllm_watchdog.knowledge.xids import meaning_of
from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.verdict import Confidence, Culprit, Finding, Kind, Phase


def root_cause(story: LogStory, *, complete: bool = False) -> Finding | None:
    """The failure that the others followed, in a log so far. With `complete`, a rank's silence counts too."""
    root = _root(story)
    if root is None or root.kind is None:
        return None
    witness, blamed = deciding_witness(story, root, complete=complete)
    kind, phase = root.kind, _phase(story)
    # A timeout says only that something was slow; during start-up, the stage says what.
    only_a_timeout = kind is Kind.ENGINE_STALL or (kind is Kind.INIT_HANG and root.vague)
    if only_a_timeout and phase is Phase.STARTUP and story.stage:
        kind = hang_kind(story.stage)
    if root.role is LineRole.CONSEQUENCE:
        confidence = Confidence.LIKELY if root.death else Confidence.POSSIBLE
    else:
        confidence = Confidence.LIKELY if root.vague or kind in WAITING_KINDS else Confidence.CERTAIN
    summary = summary_of(_with_a_frame(story, root, blamed.culprit), blamed.culprit)
    finding = Finding(
        kind=kind,
        phase=phase,
        confidence=confidence,
        summary=dated(summary, root, story.fatal) if complete else summary,
        evidence=evidence_for(story, root),
        hints=hints_in(story, root),
        cause=root.signature or f"{root.title} in {(root.frame or '').partition(' ')[0]}",
        rule="logged_failure",
    )
    return with_blame(finding, blamed.culprit, witness, blamed.reason)


def only_consequences(story: LogStory) -> bool:
    """Whether the log shows that something failed, but not what."""
    root = _root(story)
    return root is not None and root.role is LineRole.CONSEQUENCE


def _with_a_frame(story: LogStory, root: LogEvent, culprit: Culprit | None) -> LogEvent:
    """A library often prints its message before the exception, or the dump, that shows where it was."""
    if root.frame or not root.signature:
        return root
    rank = culprit.rank if culprit else None
    for event in story.fatal:
        is_the_same_fault = event.kind is root.kind and event.role is LineRole.CAUSE and not event.relayed
        is_its_dump = Note.DUMP in event.fields and event.count == 1 and root.kind not in WAITING_KINDS
        if event.frame and (is_the_same_fault or is_its_dump) and story.rank_map.of_speaker(event) in (None, rank):
            return replace(root, frame=event.frame, vllm_frame=event.vllm_frame)
    return root


def _phase(story: LogStory) -> Phase | None:
    if story.failed_while_ready:
        return Phase.SERVING
    if story.stage:
        return Phase.STARTUP
    # An excerpt has no milestones, but its frames may tell.
    phases = [event.fields[Note.PHASE] for event in story.fatal if event.fields.get(Note.PHASE) in list(Phase)]
    return Phase(phases[0]) if phases else None


def _root(story: LogStory) -> LogEvent | None:
    if not story.fatal:
        return None
    causes = _independent_causes(story)
    root = _best_cause(causes) if causes else _best_consequence(story)
    return _explanation(story, root) or root


def worst_xid(event: LogEvent, others: Iterable[LogEvent]) -> LogEvent:
    """The most severe Xid, since a failing GPU often reports a mild one first; or `event`, if that is no Xid."""
    return max((event, *others), key=_severity) if _severity(event) else event


def _severity(event: LogEvent) -> int:
    meaning = meaning_of(event.number(Group.XID) or 0)
    return meaning.severity if meaning else 0


def _independent_causes(story: LogStory) -> list[LogEvent]:
    """Once a worker is dead, what goes wrong in the others follows from that."""
    ranks = story.rank_map
    causes: list[LogEvent] = []
    dead: Culprit | None = None
    died = False
    for event in story.fatal:
        if event.death and event.role is LineRole.CONSEQUENCE and not causes:
            dead = dead or victim(ranks, event)
        died = died or event.death
        front_end_noise = died and not event.signature and event.speaker.name.startswith("APIServer")
        if event.role is not LineRole.CAUSE or front_end_noise:
            continue
        rank = ranks.of_speaker(event)
        own = dead is None or (rank is not None and rank == dead.rank) or (dead.pid or -1) == event.speaker.pid
        if own or (rank is None and event.signature and event.kind not in WAITING_KINDS):
            causes.append(event)
    return causes


def _best_cause(causes: list[LogEvent]) -> LogEvent:
    first = causes[0]
    if first.kind in DEVICE_KINDS | WAITING_KINDS:
        # Broken hardware shows as any of these, and the kernel's report can come late.
        first = next((event for event in causes if event.kind is Kind.HARDWARE_FAULT), first)
        first = worst_xid(first, causes)
    if first.relayed:
        first = next((event for event in causes if event.kind is first.kind and not event.relayed), first)
    if first.vague and first.kind is Kind.NATIVE_CRASH:
        # The process lived on to raise an exception, so it did not crash.
        first = next((event for event in causes if event.frame and event.kind not in WAITING_KINDS), first)
    if first.vague:
        # A wrapper's content follows it; a timeout that follows is only its result.
        timeouts = WAITING_KINDS - {Kind.COLLECTIVE_ERROR}
        named = (event for event in causes if event.signature and not event.vague and event.kind not in timeouts)
        detail = next((event for event in named if event.kind is not Kind.NATIVE_CRASH), None)
        if detail and detail.kind is not first.kind:
            return detail
    return first


def _best_consequence(story: LogStory) -> LogEvent:
    ranks = story.rank_map
    lost_a_peer: set[int | None] = set()
    for event in story.fatal:
        if event.kind in WAITING_KINDS:
            lost_a_peer.add(ranks.of_speaker(event))
        elif event.death:
            dead = victim(ranks, event)
            # A worker that lost its peer and then died is not where it began.
            if not lost_a_peer or (dead and dead.rank is not None and not {dead.rank, None} & lost_a_peer):
                return event
            if dead and dead.rank not in lost_a_peer and event.number(Group.CODE) == -9:
                return event
    consequences = [event for event in story.fatal if event.role is LineRole.CONSEQUENCE] or list(story.fatal)
    return min(consequences, key=lambda event: (event.vague, event.death, event.kind is Kind.WORKER_DIED))


def _explanation(story: LogStory, root: LogEvent) -> LogEvent | None:
    """A line that was harmless alone, printed just before a failure that says less than it does."""
    clues = [clue for clue in story.clues if _explains(clue, root)]
    return replace(worst_xid(clues[0], clues), role=LineRole.CAUSE) if clues else None


def _explains(clue: LogEvent, root: LogEvent) -> bool:
    if not clue.signature:
        return root.vague and not root.death and root.kind not in WAITING_KINDS
    if not clue.vague:
        return root.vague or root.role is LineRole.CONSEQUENCE or clue.kind is root.kind
    return root.role is LineRole.CONSEQUENCE and (clue.kind is Kind.HOST_OOM or (root.vague and not root.death))
