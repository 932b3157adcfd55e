import pytest

from vllm_watchdog.privacy.plain_text import BYTES_TO_TELL, encoding_of


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["INFO é\r\n", "\n█"])
def test_a_text_comes_back_from_each_encoding(mark, codec, text):
    data = (mark + text).encode(codec)
    assert data.decode(encoding_of(data[:BYTES_TO_TELL])) == text
