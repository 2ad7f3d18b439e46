import base64

import pytest

from streamweir.common.base64_text import decode_base64


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("length", [0, 254, 255, 256])
def test_both_alphabets_decode_with_and_without_padding(encode, length):
    data = bytes(range(length))
    text = encode(data).decode()

    assert decode_base64(text) == decode_base64(text.rstrip("=")) == data
