"""Responses in which the provider runs tools, with CJK and emoji in the cited text."""

import json

from tests.support.request_factory import encode_base64
from tests.support.response_builders import (
    encode_chat_chunk,
    encode_frame,
    encode_gemini_chunk,
    encode_named_frame,
)

ANTHROPIC, RESPONSES = "anthropic-messages", "openai-responses"
URL = "https://example.com/seoul"
PREFIX, CLAIM, SUFFIX = "오늘 🌤 ", "서울은 맑음 😀", "입니다."
ANSWER = PREFIX + CLAIM + SUFFIX
PNG = encode_base64(b"\x89PNG\r\n\x1a\n generated")

WEB_CITATION = {
    "type": "web_search_result_location",
    "url": URL,
    "title": "날씨",
    "cited_text": "맑음 ☀",
    "encrypted_index": "aW5kZXg=",
}


def build_text(text, *citations):
    return {"type": "text", "text": text, **({"citations": list(citations)} if citations else {})}


def build_server_call(name, call_id, **arguments):
    return {"type": "server_tool_use", "id": call_id, "name": name, "input": arguments}


def build_server_result(name, call_id, content):
    return {"type": f"{name}_tool_result", "tool_use_id": call_id, "content": content}


SEARCH_CALL = build_server_call("web_search", "srvtoolu_1", query="서울 날씨")
SEARCH_RESULT = build_server_result(
    "web_search",
    "srvtoolu_1",
    [{"type": "web_search_result", "url": URL, "title": "날씨", "encrypted_content": "cGFnZQ=="}],
)
SEARCH_BLOCKS = [
    SEARCH_CALL,
    SEARCH_RESULT,
    build_text(PREFIX),
    build_text(CLAIM, WEB_CITATION),
    build_text(SUFFIX),
]
CODE_BLOCKS = [
    build_server_call("bash_code_execution", "srvtoolu_2", command="python plot.py"),
    build_server_result(
        "bash_code_execution",
        "srvtoolu_2",
        {
            "type": "bash_code_execution_result",
            "stdout": "saved\n",
            "stderr": "",
            "return_code": 0,
            "content": [{"type": "bash_code_execution_output", "file_id": "file_1"}],
        },
    ),
    build_text("Done."),
]


def build_anthropic_body(blocks, stop_reason="end_turn", usage=None, **delta_fields):
    message = {"id": "msg_1", "usage": {"input_tokens": 10, "output_tokens": 1}}
    frames = [encode_named_frame("message_start", message=message)]
    for index, block in enumerate(blocks):
        start, deltas = _split_anthropic_block(block)
        frames += [
            encode_named_frame("content_block_start", index=index, content_block=start),
            *(
                encode_named_frame("content_block_delta", index=index, delta=delta)
                for delta in deltas
            ),
            encode_named_frame("content_block_stop", index=index),
        ]
    delta = {"stop_reason": stop_reason, **delta_fields}
    usage = {"output_tokens": 5, **(usage or {})}
    frames += [
        encode_named_frame("message_delta", delta=delta, usage=usage),
        encode_named_frame("message_stop"),
    ]
    return _encode_as_utf8(frames)


def _split_anthropic_block(block):
    if block["type"] == "text":
        citations = block.get("citations", ())
        deltas = [{"type": "citations_delta", "citation": citation} for citation in citations]
        return build_text(""), [*deltas, {"type": "text_delta", "text": block["text"]}]
    if block["type"] == "thinking":
        names = ("thinking", "signature")
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
        return block | dict.fromkeys(names, ""), deltas
    if "input" in block:
        text = json.dumps(block["input"], ensure_ascii=False)
        deltas = [
            {"type": "input_json_delta", "partial_json": part} for part in (text[:5], text[5:])
        ]
        return block | {"input": {}}, deltas
    if block["type"] == "compaction":
        delta = {"type": "compaction_delta", "content": block["content"]}
        return block | {"content": None}, [delta]
    return block, []


def build_message_item(*parts, item_id="msg_1"):
    """Each part is a text and a list of its annotations."""
    content = [
        {"type": "output_text", "text": text, "annotations": annotations}
        for text, annotations in parts
    ]
    fields = {"type": "message", "role": "assistant", "status": "completed"}
    return fields | {"id": item_id, "content": content}


URL_ANNOTATION = {
    "type": "url_citation",
    "url": URL,
    "title": "날씨",
    "start_index": len(PREFIX),
    "end_index": len(PREFIX + CLAIM),
}
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"}
SEARCH_ITEM = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "서울 날씨", "sources": [{"type": "url", "url": URL}]},
}
SEARCH_ITEMS = [REASONING_ITEM, SEARCH_ITEM, build_message_item((ANSWER, [URL_ANNOTATION]))]
CODE_ITEM = {
    "type": "code_interpreter_call",
    "id": "ci_1",
    "status": "completed",
    "code": "print(2)",
    "container_id": "cntr_1",
    "outputs": [{"type": "logs", "logs": "2"}],
}
IMAGE_ITEM = {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": PNG}


def build_responses_body(items, final_items=None, input_tokens=10):
    frames = [encode_named_frame("response.created", response={"id": "resp_1"})]
    for index, item in enumerate(items):
        start = {name: item[name] for name in item.keys() & {"type", "id", "name", "call_id"}}
        frames.append(
            encode_named_frame("response.output_item.added", output_index=index, item=start)
        )
        for part_index, part in enumerate(item["content"] if item["type"] == "message" else ()):
            position = {"output_index": index, "content_index": part_index}
            frames.append(
                encode_named_frame("response.output_text.delta", delta=part["text"], **position)
            )
            frames += [
                encode_named_frame(
                    "response.output_text.annotation.added", annotation=annotation, **position
                )
                for annotation in part["annotations"]
            ]
        frames.append(
            encode_named_frame("response.output_item.done", output_index=index, item=item)
        )
    usage = {"input_tokens": input_tokens, "output_tokens": 5, "total_tokens": input_tokens + 5}
    output = items if final_items is None else final_items
    response = {"id": "resp_1", "output": output, "usage": usage}
    return _encode_as_utf8([*frames, encode_named_frame("response.completed", response=response)])


def _encode_as_utf8(frames):
    """Replaces JSON escapes with raw UTF-8, so that a chunk boundary can split a character."""
    encoded_frames = []
    for frame in frames:
        header, _, data = frame.partition(b"data: ")
        text = json.dumps(json.loads(data), ensure_ascii=False, separators=(",", ":"))
        encoded_frames.append(b"%bdata: %b\n\n" % (header, text.encode()))
    return b"".join(encoded_frames)


def _build_gemini_search_body():
    segment = {
        "startIndex": len(PREFIX.encode()),
        "endIndex": len((PREFIX + CLAIM).encode()),
        "text": CLAIM,
    }
    grounding = {
        "webSearchQueries": ["서울 날씨"],
        "groundingChunks": [{"web": {"uri": URL, "title": "날씨"}}],
        "groundingSupports": [{"segment": segment, "groundingChunkIndices": [0]}],
    }
    candidate = {"finishReason": "STOP", "groundingMetadata": grounding}
    return encode_gemini_chunk({"text": ANSWER}) + encode_frame({"candidates": [candidate]})


def _build_chat_search_body():
    citation = {name: value for name, value in URL_ANNOTATION.items() if name != "type"}
    annotations = [{"type": "url_citation", "url_citation": citation}]
    return (
        encode_chat_chunk({"content": ANSWER})
        + encode_chat_chunk({"annotations": annotations}, "stop")
        + b"data: [DONE]\n\n"
    )


SEARCH_BODIES = {
    ANTHROPIC: build_anthropic_body(SEARCH_BLOCKS),
    RESPONSES: build_responses_body(SEARCH_ITEMS),
    "google-generative-ai": _build_gemini_search_body(),
    "openai-chat": _build_chat_search_body(),
}
