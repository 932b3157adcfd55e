"""The last step of a finding's advice: from what its rule advised to what applies in this situation."""

import re

from vllm_watchdog.knowledge.advice import advice_for, advice_in
from vllm_watchdog.knowledge.advice_terms import reworded
from vllm_watchdog.knowledge.signature_files import load_signatures
from vllm_watchdog.knowledge.situation import Situation
from vllm_watchdog.verdict import Finding, PathStage, Side

_PLACEHOLDER = re.compile(r"\{\w+\}")


def fitted_advice(finding: Finding, situation: Situation) -> tuple[str, ...]:
    """The kind's sentences are chosen anew, shipped signatures' are reworded or left out, and any other stays."""
    kind, given = finding.kind, finding.advice
    lists = [advice_for(kind, side) for side in (None, *Side)] + [advice_for(kind, None, stage) for stage in PathStage]
    general = {sentence for sentences in lists for sentence in sentences}
    own = {sentence: _fitted(sentence, situation) for sentence in given if sentence not in general}
    fitting = advice_in(situation, kind, finding.side, finding.stage)
    # Beside a signature's own advice, a rule gives only the first sentence of the kind's.
    if any(own.values()) and not any(set(sentences) <= set(given) for sentences in lists if sentences[1:]):
        fitting = fitting[:1]
    texts = [text for sentence in given for text in ([own[sentence]] if sentence in own else fitting) if text]
    return tuple(dict.fromkeys(texts)) or fitting


def _fitted(sentence: str, situation: Situation) -> str | None:
    text = reworded(sentence, situation)
    return text if text == sentence or _is_shipped(sentence) else sentence


def _is_shipped(sentence: str) -> bool:
    """A site knows its own servers, so what its signatures advise is never changed."""
    forms = (form for signature in load_signatures() for form in signature.advice)
    parts = (_PLACEHOLDER.split(form) for form in forms)
    return any(
        sentence.startswith(fixed[0]) and re.fullmatch(".+".join(map(re.escape, fixed)), sentence) for fixed in parts
    )
