"""The circumstances of a verdict in words: what was running, and where."""

from vllm_watchdog.reports.phrases import one_line
from vllm_watchdog.verdict import Circumstances

_MAX_CHARACTERS = 120  # of one fact


def context_line(circumstances: Circumstances | None) -> str:
    """What was running. A fact that was not seen is left out, so it may be empty. It is plain text, not markup."""
    if circumstances is None:
        return ""
    return _joined(
        {
            "vLLM {}": circumstances.versions.get("vllm"),
            "model {}": circumstances.model,
            "platform {}": circumstances.platform,
            "{}": circumstances.parallelism,
            "attention {}": circumstances.attention_backend,
            "speculative decoding {}": circumstances.speculative_decoding,
        }
    )


def place_line(circumstances: Circumstances | None) -> str:
    """Where it ran, in the same manner."""
    if circumstances is None:
        return ""
    return _joined(
        {
            "node {}": circumstances.node,
            "namespace {}": circumstances.namespace,
            "workload {}": circumstances.workload,
            "image {}": circumstances.image,
        }
    )


def _joined(facts: dict[str, str | None]) -> str:
    return ", ".join(form.format(one_line(fact, _MAX_CHARACTERS)) for form, fact in facts.items() if fact)
