"""Finds where a client's text begins in a line: prompts, outputs and token ids."""

import re

REMOVED = "[removed]"
RECORD_ANCHORS = ("Received request", "Generated response", "Generated text", " details: ", "rompt: ", "JSON body")

_KEYS = (
    r"(?:en|de)coder_prompt|prompts?|prompt_text|messages|content|reasoning(?:_content)?|input|input_value"
    r"|outputs?|(?:output_|generated_|delta_|current_|previous_)?text|body|arguments|query|documents"
)
CLIENT_TEXT_START = re.compile(
    r"(?:Received request|Generated response) [^\n]{0,256}?: (?=\w{1,32}:)"
    r"|Request [^\n]{0,256}? (?:details|JSON body): |(?:Prompt|Generated text|[Rr]equest body): |response_body="
    rf"|\b(?:{_KEYS})\\?['\"]? ?[:=] ?(?=[bu]?\\?['\"]|[\[({{]{{1,3}} ?\\?['\"{{A-Z]|\[{{1,2}}\d)"
    r"|token_ids\\?['\"]? ?[:=] ?(?=[\[({]|array|tensor)"
    # A crash dump's draft tokens, a grammar's rejected ones, and the sampling parameters that hold a client's words.
    r"|spec_decode_tokens=(?=\{[^}])|(?:for|rejected) tokens (?=\[?\d)"
    r"|\b(?:stop|bad_words|choice|json|regex|grammar|structural_tag|extra_args)=(?=[\[{]?['\"])"
)


def cut_client_text(text: str) -> str:
    """Cuts to the end of the line: where the client's text ends is itself in the client's hands."""
    start = CLIENT_TEXT_START.search(text)
    return text[: start.end()] + REMOVED if start else text
