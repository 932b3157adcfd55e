"""Keeps a finding's culprit together with the reason why it was named, or why none was."""

from dataclasses import replace

from vllm_watchdog.verdict import Culprit, Finding, Stance, Testimony


def with_blame(finding: Finding, culprit: Culprit | None, witness: str, reason: str) -> Finding:
    """For a fault that has only one witness."""
    ranks = (culprit.rank,) if culprit and culprit.rank is not None else ()
    testimony = Testimony(witness, Stance.NAMES if culprit else Stance.ABSTAINS, reason, ranks)
    return replace(finding, culprit=culprit, culprit_reason=reason, witnesses=(testimony,))


def with_blame_of(finding: Finding, other: Finding) -> Finding:
    return replace(finding, culprit=other.culprit, culprit_reason=other.culprit_reason, witnesses=other.witnesses)
