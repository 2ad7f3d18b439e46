"""Media whose declared type is wrong, and replayed arguments that are JSON text."""

import base64
import json

import pytest
from pydantic import ValidationError

from tests.support.request_factory import (
    CLAUDE,
    CONVERSE,
    GEMINI,
    GPT,
    ONE_MODEL_PER_API,
    build_assistant_message,
    build_provider_body,
    build_provider_json,
    build_tool_call,
    build_tool_result,
    build_user_message,
    encode_base64,
    get_rejection_message,
)

FILES = {
    "image/png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "image/jpeg": b"\xff\xd8\xff\xe0\0\x10JFIF",
    "image/gif": b"GIF89a\x01\0\x01\0\x80",
    "image/webp": b"RIFF\n\0\0\0WEBPVP8 ",
    "application/pdf": b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n",
}
ARGUMENTS = {"city": 'São "Paulo"'}


def build_media(declared_type, content, **fields):
    return {"type": "image", "mimeType": declared_type, "data": encode_base64(content), **fields}


def build_tool_conversation(tool_call, *output):
    return [
        build_user_message("Go."),
        build_assistant_message(None, tool_call),
        build_tool_result("c1", *output),
    ]


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize("actual_type", FILES)
def test_media_is_sent_as_the_type_of_its_bytes(model, actual_type):
    def build_body(declared_type):
        media = build_media(declared_type, FILES[actual_type] + bytes(40))
        data_url = media | {"data": f"data:{declared_type};base64,{media['data']}"}
        return build_provider_json(
            model,
            messages=[
                *build_tool_conversation(build_tool_call("c1"), media),
                build_user_message(data_url),
            ],
        )

    expected = build_body(actual_type)

    converse_format = f'"format":"{actual_type.partition("/")[2]}"'
    assert expected.count(converse_format if model == CONVERSE else actual_type) == 2
    for declared_type in [*FILES, "application/octet-stream", "text/plain"]:
        assert build_body(declared_type) == expected


def test_url_safe_base64_is_detected():
    data = base64.urlsafe_b64encode(FILES["image/jpeg"]).decode()

    assert "image/jpeg" in build_provider_json(
        GEMINI, messages=[build_user_message(build_media("image/png", b"", data=data))]
    )


def test_a_pdf_declared_as_an_image_gets_a_pdf_file_name():
    media = build_media("image/png", FILES["application/pdf"], name="scan.png")

    assert '"filename":"scan.png.pdf"' in build_provider_json(
        GPT, messages=[build_user_message(media)]
    )


def test_an_unsupported_format_is_named_by_its_actual_type():
    media = build_media("image/jpeg", b"\0\0\0\x18ftypheic\0\0\0\0")

    assert "it is image/heic" in get_rejection_message(CLAUDE, messages=[build_user_message(media)])


def test_a_text_document_may_begin_with_a_signature():
    media = build_media("text/plain", b"%PDF-1.7 is the first line of a PDF.")

    assert "is the first line" in build_provider_json(GPT, messages=[build_user_message(media)])


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize(
    "fields",
    [
        {"arguments": json.dumps(ARGUMENTS)},
        {"arguments": json.dumps(json.dumps(ARGUMENTS))},
        {"arguments": None, "rawArguments": json.dumps(json.dumps(ARGUMENTS))},
    ],
)
def test_encoded_arguments_are_replayed_as_an_object(model, fields):
    expected = build_provider_body(
        model, messages=build_tool_conversation(build_tool_call("c1", arguments=ARGUMENTS), "Sunny")
    )

    assert (
        build_provider_body(
            model, messages=build_tool_conversation(build_tool_call("c1", **fields), "Sunny")
        )
        == expected
    )


@pytest.mark.parametrize("text", ["", '"{\\"city\\":', '"[1]"'])
def test_arguments_that_encode_no_object_are_rejected(text):
    with pytest.raises(ValidationError, match="arguments"):
        build_provider_body(
            CLAUDE, messages=build_tool_conversation(build_tool_call("c1", arguments=text), "Sunny")
        )


@pytest.mark.parametrize(
    "text", ['{"a":1}', '"{\\"city\\":', json.dumps(json.dumps({"a": [{}] * 9999}))], ids=len
)
def test_other_raw_arguments_are_not_replayed(text):
    truncated_call = build_tool_call("c1", arguments=None, rawArguments=text)

    assert "tool_use" not in build_provider_json(
        CLAUDE, messages=build_tool_conversation(truncated_call, "Sunny")
    )
