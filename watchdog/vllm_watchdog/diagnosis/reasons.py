"""What a witness says about who is at fault, in one form for hangs, logs and deaths, and how a finding keeps it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from vllm_watchdog.verdict import Culprit, Evidence, Finding, Stance, Testimony


@dataclass(frozen=True, slots=True)
class Statement:
    stance: Stance
    reason: str
    processes: tuple[Culprit, ...] = ()  # the one that it names, or those that it clears
    is_enough_alone: bool = True  # otherwise its name only confirms another witness's
    evidence: tuple[Evidence, ...] = ()

    @property
    def culprit(self) -> Culprit | None:
        return self.processes[0] if self.stance is Stance.NAMES else None

    def testimony(self, witness: str) -> Testimony:
        """The part of it that is published."""
        ranks = sorted(each.rank for each in self.processes if each.rank is not None)
        return Testimony(witness, self.stance, self.reason, tuple(ranks))


def abstains(reason: str) -> Statement:
    return Statement(Stance.ABSTAINS, reason)


def accuses(culprit: Culprit, reason: str) -> Statement:
    return Statement(Stance.NAMES, reason, (culprit,))


def clears(processes: Iterable[Culprit], reason: str) -> Statement:
    return Statement(Stance.CLEARS, reason, tuple(processes))


def with_blame(finding: Finding, culprit: Culprit | None, witness: str, reason: str) -> Finding:
    """Names the culprit, or nobody, on the word of one witness."""
    statement = accuses(culprit, reason) if culprit else abstains(reason)
    return replace(finding, culprit=culprit, culprit_reason=reason, witnesses=(statement.testimony(witness),))


def with_blame_of(finding: Finding, other: Finding) -> Finding:
    return replace(finding, culprit=other.culprit, culprit_reason=other.culprit_reason, witnesses=other.witnesses)
