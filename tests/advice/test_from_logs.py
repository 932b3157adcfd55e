"""Circumstances and advice as `diagnose` gives them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.logs.reading import ILLEGAL, RECORDED, diagnose_logs, record, story_of, worker_dies, worker_raises
from tests.support.programs import cli
from vllm_watchdog.evidence.setup import Setup
from vllm_watchdog.reports.phrases import context_line

SIZES = "tensor_parallel_size=2, pipeline_parallel_size=1, data_parallel_size=1"
HIP = "RuntimeError: HIP error: an illegal memory access was encountered"
OWN_SIGNATURE = """[[signature]]
id = "site-fault"
kind = "device_error"
phrases = "site fault"
title = "The site's own fault"
advice = "Run nvidia-smi on the host, and restart with --enforce-eager."
sample = "site fault"
"""


def start(version="0.14.0", model="acme/tern", arguments="", config="speculative_config=None", more=()):
    engine = f"Initializing a V1 LLM engine (v{version}) with config: model='/cache/7f3a', {config}, {SIZES}"
    return [
        record(f"vLLM API server version {version}"),
        record(f"non-default args: {{'model': '{model}'{arguments}}}"),
        record(f"{engine}, device_config=cuda"),
        *more,
        "INFO:     Application startup complete.",
    ]


def fails(error):
    return worker_raises("Worker_TP1 pid=9", error)


@pytest.fixture
def diagnose(tmp_path):
    def run(*lines, **options):
        (tmp_path / "vllm.log").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return diagnose_logs([tmp_path / "vllm.log"], **options)

    return run


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("stopped", "vLLM 0.32.0, model distilbert/distilgpt2, TP 2"),
        ("stall-0.11", "vLLM 0.11.0.post2, model distilbert/distilgpt2, platform cpu, TP 2, attention Torch SDPA"),
    ],
)
def test_a_real_logs_context(name, line):
    assert context_line(diagnose_logs([RECORDED / f"{name}.log"]).circumstances) == f"{line}, speculative decoding off"


def test_the_terminal_opens_with_the_context_and_the_json_has_the_same_advice(tmp_path):
    log = tmp_path / "vllm.log"
    log.write_text("\n".join([*start(arguments=", 'enforce_eager': True"), *fails(HIP)]) + "\n")
    shown = cli("diagnose", log, env={"COLUMNS": "200"}).stdout
    verdict = json.loads(cli("diagnose", "--json", log).stdout)
    assert shown.splitlines()[1] == "vLLM 0.14.0, model acme/tern, platform rocm, TP 2, speculative decoding off"
    assert verdict["circumstances"] == verdict["incident"]["circumstances"]
    assert verdict["incident"]["advice"][0].endswith("rerun with AMD_SERIALIZE_KERNEL=3.")
    assert all(sentence in shown for sentence in verdict["incident"]["advice"])
    assert "vllm-watchdog runbook illegal_memory_access" in shown


@pytest.mark.parametrize(
    ("origin", "message", "backend", "platform"),
    [
        ("cuda.py", "Using FLASH_ATTN attention backend out of potential backends: ['A', 'B'].", "FLASH_ATTN", "cuda"),
        ("cuda.py", "Using AttentionBackendEnum.FLASHINFER backend.", "FLASHINFER", "cuda"),
        ("platforms/cuda.py", "Using Flash Attention backend on V1 engine.", "Flash Attention", "cuda"),
        ("rocm.py", "Using TRITON_ATTN backend (selected via --attention-backend).", "TRITON_ATTN", "rocm"),
        ("rocm.py", "Using Aiter Flash Attention backend on V1 engine.", "Aiter Flash Attention", "rocm"),
        ("rocm.py", "Found incompatible backend(s) [A] with B. Overriding with C_ATTN out of x", "C_ATTN", "rocm"),
        ("cuda.py", "Using backend AttentionBackendEnum.FLASH_ATTN for vit attention", None, "cuda"),
        ("rocm.py", "Using Torch SDPA backend for ViT model.", None, "cuda"),
        ("fp8.py", "Using DeepGEMM backend.", None, "cuda"),
    ],
)
def test_the_attention_backend_is_told_from_other_backends(diagnose, origin, message, backend, platform):
    known = diagnose(*start(more=[record(message, origin=f"{origin}:1")])).circumstances
    assert (known.attention_backend, known.platform) == (backend, platform)


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ("SpeculativeConfig(method='eagle3', model='acme/draft', num_spec_tokens=3)", "eagle3 (3 tokens)"),
        ("SpeculativeConfig(method='mtp', model=None, num_spec_tokens=1)", "mtp (1 token)"),
        ("SpeculativeConfig(draft_model='[ngram]', num_spec_tokens=5)", "ngram (5 tokens)"),
        ("SpeculativeConfig(draft_model='acme/draft', num_spec_tokens=5)", "on (5 tokens)"),
    ],
)
def test_speculative_decoding_is_named_and_suspected(diagnose, config, shown):
    found = diagnose(*start(config=f"speculative_config={config}"), *fails(f"RuntimeError: {ILLEGAL}")).incident
    assert (found.circumstances.speculative_decoding, found.circumstances.model) == (shown, "acme/tern")
    assert found.advice[1].startswith("Try speculative decoding off")


def test_a_crash_keeps_its_own_lifes_circumstances_when_another_release_was_started_after_it(diagnose):
    found = diagnose(*start("0.11.0", "old/model"), *fails(f"RuntimeError: {ILLEGAL}"), *start()).incident
    assert (found.circumstances.versions["vllm"], found.circumstances.model) == ("0.11.0", "old/model")
    assert "VLLM_ATTENTION_BACKEND" in found.advice[1]


def test_an_excerpt_tells_its_vendor_by_its_error_and_claims_nothing_else(diagnose):
    verdict = diagnose(*fails(HIP))
    assert "AMD_SERIALIZE_KERNEL=3" in verdict.incident.advice[0]
    assert context_line(verdict.circumstances) == ""


def test_more_of_the_log_is_asked_for_only_where_its_start_is_missing(diagnose):
    assert "earlier part" in " ".join(diagnose(*worker_dies(1)).incident.advice)
    assert "earlier part" not in " ".join(diagnose(*start(), *worker_dies(1)).incident.advice)


def test_a_sites_own_advice_is_never_changed(diagnose, tmp_path):
    (tmp_path / "site.toml").write_text(OWN_SIGNATURE)
    log = [*start("0.14.0+rocm700", arguments=", 'enforce_eager': True"), *fails("RuntimeError: site fault")]
    found = diagnose(*log, signatures=[tmp_path / "site.toml"]).incident
    assert found.circumstances.platform == "rocm"
    assert found.advice[0] == "Run nvidia-smi on the host, and restart with --enforce-eager."


def test_a_models_name_is_redacted(diagnose):
    known = diagnose(*start(model="s3://user:hunter2hunter2@bucket/project-x"), redact=["project-x"]).circumstances
    assert known.model.startswith("s3://")
    assert "hunter2" not in known.model
    assert "project-x" not in known.model


@pytest.mark.parametrize(
    ("versions", "platform"),
    [
        ({"vllm": "0.11.0", "torch": "2.8.0+cu128"}, "cuda"),
        ({"vllm": "0.11.1rc2.dev141+g38f225c2a.rocm700", "torch": "2.9.0a0+git1c57644"}, "rocm"),
        ({"vllm": "0.11.0+empty", "torch": "2.7.1+cpu", "torch-npu": "2.7.1"}, "npu"),
        ({"vllm": "0.32.0+cpu", "torch": "2.13.0+cpu"}, "cpu"),
        ({"vllm": "0.11.0", "torch": "2.8.0+cpu"}, None),
        ({"vllm": "0.11.0", "nvidia driver": "580.65"}, None),
    ],
)
def test_packages_tell_the_platform_only_where_they_prove_it(versions, platform):
    assert Setup(versions=versions).circumstances().platform == platform


PIECES = ["model=", "'model': ", "'", "''", "a", ", ", "speculative_config=", "SpeculativeConfig(", ")", "dtype=", "é"]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_config_line_gives_facts_that_are_not_empty(pieces):
    facts = story_of([record(f"Initializing a V1 LLM engine (v0.9.1) with config: {''.join(pieces)}")]).facts
    assert facts["version"] == "0.9.1"
    assert all(facts.values())
