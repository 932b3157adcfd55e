"""The report, as Markdown that reads well in a terminal."""

from vllm_watchdog.evidence.capture import Capture


def render_report(capture: Capture) -> str:
    verdict = capture.verdict
    lines = [f"# vLLM is {verdict.state}", "", verdict.summary, ""]
    lines += [f"- {each.role} {each.pid}: {each.activity} in {each.frame}" for each in verdict.processes]
    return "\n".join(lines) + "\n"
