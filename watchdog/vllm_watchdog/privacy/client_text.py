"""Finds where a client's text begins in a line: prompts, outputs, token ids and grammars."""

import re

REMOVED = "[removed]"
RECORD_ANCHORS = (
    *("Received request", "Generated response", "Generated text", " details: ", "rompt: ", "JSON body"),
    *("Grammar error", "LLMatcher error"),
)

_KEYS = (
    r"(?:en|de)coder_prompt|prompts?|prompt_text|messages|content|reasoning(?:_content)?|input|input_value"
    r"|outputs?|(?:output_|generated_|delta_|current_|previous_)?text|body|arguments|query|documents"
    r"|(?:guided_)?(?:regex|grammar|choice|json)|(?:json_)?schema|structural_tag|response_format|tools"
)
CLIENT_TEXT_START = re.compile(
    r"(?:Received request|Generated response) [^\n]{0,256}?: (?=\w{1,32}:)"
    r"|Request [^\n]{0,256}? (?:details|JSON body): |(?:Prompt|Generated text|[Rr]equest body): |response_body="
    rf"|\b(?:{_KEYS})\\?['\"]? ?[:=] ?(?=[bu]?\\?['\"]|[\[({{]{{1,3}} ?\\?['\"{{A-Z]|\[{{1,2}}\d)"
    r"|token_ids\\?['\"]? ?[:=] ?(?=[\[({]|array|tensor)"
    # A crash dump's draft tokens, a grammar's rejected ones, and the sampling parameters that hold a client's words.
    r"|spec_decode_tokens=(?=\{[^}])|(?:for|rejected) tokens (?=\[?\d)"
    r"|\b(?:stop|bad_words|extra_args)=(?=[\[{]?['\"])"
    r"|[Mm]odel[ _]output: |matching user input: "
)
# What vLLM and its backends put before a regex, grammar or schema that they reject, or before a piece of one.
REJECTED_GRAMMAR = re.compile(
    # vLLM
    r"Failed to (?:transform [a-z ]{1,20} into a \w++|compile regex[\w -]{0,30}|convert the grammar[\w ]{0,30}): "
    r"|Invalid (?:JSON )?(?:grammar|structural tag|regex|(?:JSON|json) schema)(?: specification| error)?: "
    r"|Error (?:parsing regex|serializing [a-z ]{1,30} jsonschema): |Regex uses unsupported feature[a-z ]{0,30}: "
    r"|quantifiers\)\. Pattern: |Trigger (?=.{0,4096} not found in triggers)|Referenced rules are not defined: "
    r"|Mismatched quotes in |Grammar error: "
    # xgrammar
    r"|cpp/(?:\w{0,30}(?:regex|grammar|schema|structural|earley|fsm|lark)\w{0,30})\.(?:cc|h):\d++: "
    r"|EBNF (?:parser?|lexer) error|Regex parsing (?:error|warning)|Lark error at |The JSON string is:"
    # llguidance
    r"|LLMatcher error: |Parser Error: |invalid regex |regex parse error:|Unsatisfiable schema: "
    # outlines and lm-format-enforcer
    r"|Unsupported JSON Schema structure |Invalid reference path: |incompatible with the regex |Failed to build DFA"
    r"|Could not translate the instance |LMFormatEnforcer Problem\. |Received an invalid character "
    r"|interegular\.patterns\.\w++: |lark\.exceptions\.\w++: |jsonschema\.exceptions\.\w++: "
)


def cut_client_text(text: str) -> str:
    """Removes a client's text, and the rest of the line: where that text seems to end is in the client's hands."""
    for pattern in (CLIENT_TEXT_START, REJECTED_GRAMMAR):
        if start := pattern.search(text):
            text = text[: start.end()] + REMOVED
    return text
