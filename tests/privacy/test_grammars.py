"""The messages are those of vLLM 0.11 and 0.32, and what their backends say of a bad regex, grammar or schema."""

import pytest

from tests.logs import savings
from tests.logs.reading import ILLEGAL, error, events_of, fault, record, started, traceback, worker_raises
from tests.privacy.test_credentials import tail_of
from vllm_watchdog.plumbing.codec import to_json

BY_WORDING = [
    'ValueError: Grammar error: at 1(8): invalid regex "hush(a" (in regex): regex parse error:\n    hush(a\n        ^\n'
    "error: unclosed group\n   1 | start: /hush(a/\n              ^\n",
    "vllm.exceptions.VLLMValidationError: Grammar error: Unknown format: hush",
    "ValueError: Failed to convert the grammar from GBNF to Lark: Rule 'hush' not found",
    "ValueError: Invalid grammar specification: Trigger hush not found in triggers ['hush']",
    "ValueError: Failed to transform json schema into a regex: Unsupported type: hush",
    "ValueError: Failed to transform regex into a grammar: hush",
    "ValueError: Failed to compile regex for lm-format-enforcer: hush",
    "ValueError: Error parsing regex: unknown group name 'hush' at position 4",
    "ValueError: Regex compilation timed out after 5s. (e.g. nested quantifiers). Pattern: (hush+)+\nhush",
    "ValueError: Referenced rules are not defined: hush",
    "ValueError: The vocabulary provided is incompatible with the regex 'hush'. Found no transitions from state 32",
    'RuntimeError: [04:31:59] /project/cpp/grammar_parser.cc:820: EBNF parser error at line 1, column 10: Rule "hush"',
    "RuntimeError: [04:31:59] /project/cpp/json_schema_converter.cc:4939: Check failed: The JSON string is:{hush\nhush",
    "RuntimeError: Lark error at line 2, column 15: expected ')' after group\nfoo: \"hush\" ((\n              ^",
    "xgrammar.exception.InvalidStructuralTagError: Invalid structural tag error: Format type not recognized: hush",
]
BY_FRAME = [
    (
        "re.error: unknown group name 'hush'",
        "vllm/v1/structured_output/backend_outlines.py:validate_regex_is_buildable",
    ),
    ("ValueError: Format hush is not supported", "vllm/v1/structured_output/backend_outlines.py:compile_grammar"),
    ("KeyError: 'hush'", "lmformatenforcer/jsonschemaparser.py:get_parser"),
]
REJECTIONS = [(message, "vllm/v1/core/sched/scheduler.py:schedule") for message in BY_WORDING] + BY_FRAME
LAYOUTS = {
    "logged": lambda rows: error(rows, "EngineCore pid=5", "core.py:7"),
    "printed": lambda rows: [f"(EngineCore pid=5) {row}" for row in rows],
    "bare": lambda rows: rows,
}
CHAIN = ["", "The above exception was the direct cause of the following exception:", ""]


def rejection(message, frame):
    return traceback(message, "vllm/v1/engine/core.py:run_engine_core", frame, "lib.py:inner")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tail_shows_the_error_and_what_follows_but_not_the_grammar(layout):
    for message, frame in REJECTIONS:
        rows = LAYOUTS[layout]([*rejection(message, frame), *CHAIN, *traceback("OSError: kept", "a.py:b")])
        rows.insert(9, record("another writer", "Worker pid=6"))
        text = tail_of(savings.plain([*rows, record("the end")]))
        assert "hush" not in text
        assert all(kept in text for kept in (message.split(": ")[0], "OSError: kept", "another writer", "the end"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_event_holds_it(layout):
    for message, frame in REJECTIONS:
        log = [*started(), *LAYOUTS[layout](["EngineCore encountered a fatal error.", *rejection(message, frame)])]
        assert fault(log)[0] == "engine_exception"
        assert not [event for event in events_of(log) if b"hush" in to_json(event)]


@pytest.mark.parametrize(
    "rows",
    [
        [
            "LLMatcher error: Parser Error: token hush does not satisfy the grammar",
            "<state>",
            "Tokens: hush",
            "</state>",
        ],
        ["create_error_response called with ValueError: Grammar error: Invalid type: hush"],
        ["got {'structured_outputs': {'regex': 'hush'}}"],
        ['got {"response_format": {"json_schema": {"name": "hush"}}}'],
        ["got Request(guided_choice=['hush'])"],
    ],
)
def test_it_also_goes_where_nothing_is_raised(rows):
    assert "hush" not in tail_of(savings.plain(record(row, level="WARNING") for row in rows))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_crash_right_after_a_rejection_is_kept(layout):
    log = [*started(), *LAYOUTS[layout]([BY_WORDING[1]]), "Fatal Python error: Segmentation fault"]
    assert "Segmentation fault" in tail_of(savings.plain(log))


def test_a_fault_of_the_server_under_a_backends_frame_is_kept():
    frame = "vllm/v1/structured_output/utils.py:apply_grammar_bitmask"
    assert ILLEGAL in tail_of(savings.plain(worker_raises("Worker pid=6", f"RuntimeError: {ILLEGAL}", frame)))
    assert "named 'x'" in tail_of(savings.plain(rejection("ModuleNotFoundError: No module named 'x'", BY_FRAME[1][1])))


def test_a_models_output_that_an_exception_quotes_goes_from_the_tail_too():
    rows = worker_raises("Worker pid=6", "ValueError: No answer in <think>hush\nhush</think>")
    text = tail_of(savings.plain([*rows, record("the end")]))
    assert "hush" not in text
    assert all(kept in text for kept in ("ValueError: No answer in [removed]", "the end"))
