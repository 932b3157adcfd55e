import pytest

from vllm_watchdog.privacy.redaction import Redactor
from vllm_watchdog.privacy.secret_names import allowed_variables


@pytest.mark.parametrize(
    "ending",
    ["API_KEY", "SSH_KEY", "TOKEN", "SECRET", "PASSWD", "CREDENTIALS", "AUTHORIZATION", "COOKIE", "CONNECTION_STRING"],
)
def test_a_secrets_name_is_neither_collected_nor_shown(ending):
    assert allowed_variables({f"VLLM_{ending}": "hush"}) == {}
    assert Redactor().line(f"VLLM_{ending}=hush") == f"VLLM_{ending}=[removed]"


def test_variables_are_left_out_on_suspicion_alone():
    shown = {"NCCL_DEBUG": "INFO", "VLLM_MAX_TOKENS": "9", "VLLM_TOKENIZER_MODE": "auto"}
    hidden = dict.fromkeys(["VLLM_KEYRING", "NCCL_AUTH_FILE", "VLLM_PASS_1", "VLLM_WATCHDOG_PEER", "HOME"], "hush")
    assert allowed_variables(shown | hidden) == shown
