"""Gemini and Chat Completions responses with provider tools, files and non-ASCII cited text."""

from tests.support.response_builders import encode_chat_chunk, encode_frame, encode_gemini_chunk

GEMINI, CHAT = "google-generative-ai", "openai-chat"
FIRST_TEXT, SECOND_TEXT = "서울 🌧️ 비가 온다. ", "東京は晴れ 😀 です。"
SEOUL = {"uri": "https://a.example/서울", "title": "날씨"}
TOKYO = {"uri": "https://b.example/", "title": "天気"}
UNCITED = {"uri": "https://c.example/", "title": "Other"}
IMAGE_DATA = "iVBORw0KGgoAAAANSUhEUg=="
DONE_FRAME = b"data: [DONE]\n\n"

CODE_PART = {
    "executableCode": {"language": "PYTHON", "code": "print('雨')"},
    "thoughtSignature": "Y29kZQ==",
}
CODE_RESULT_PART = {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "雨\n"}}
IMAGE_PART = {
    "inlineData": {"mimeType": "image/png", "data": IMAGE_DATA},
    "thoughtSignature": "aW1hZ2U=",
}
SEARCH_CALL_PART = {
    "toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "id": "s1", "args": {"queries": ["a", "b"]}},
    "thoughtSignature": "Y2FsbA==",
}
SEARCH_RESULT_PART = {
    "toolResponse": {"toolType": "GOOGLE_SEARCH_WEB", "id": "s1"},
    "thoughtSignature": "cmVzdWx0",
}


def build_support(text, segment_text, *chunk_indices, offset_error=0):
    """A grounding support for the last occurrence of `segment_text` in `text`."""
    start = text.encode().rindex(segment_text.encode()) + offset_error
    segment = {"endIndex": start + len(segment_text.encode()), "text": segment_text}
    return {
        "segment": segment | ({"startIndex": start} if start else {}),
        "groundingChunkIndices": chunk_indices,
    }


def encode_gemini_ending(*parts, finish="STOP", **candidate_fields):
    candidate = {"content": {"parts": parts}, "finishReason": finish, **candidate_fields}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10}
    return encode_frame({"candidates": [candidate], "usageMetadata": usage})


def build_gemini_body():
    """Its second support crosses the code, from one text block into the next."""
    text = FIRST_TEXT + SECOND_TEXT
    grounding = {
        "webSearchQueries": ["날씨", "天気", "날씨", ""],
        "groundingChunks": [{"web": SEOUL}, {"web": TOKYO}, {"web": UNCITED}],
        "groundingSupports": [
            build_support(text, "서울 🌧️", 0),
            build_support(text, "온다. 東京は晴れ 😀", 1),
        ],
    }
    return b"".join(
        [
            encode_gemini_chunk({"text": FIRST_TEXT}),
            encode_gemini_chunk(CODE_PART, CODE_RESULT_PART),
            encode_gemini_chunk({"text": SECOND_TEXT}, IMAGE_PART),
            encode_gemini_ending(groundingMetadata=grounding),
        ]
    )


def build_chat_body():
    tool = {"index": 0, "type": "search", "arguments": '{"query": "날씨"}'}
    results = {"results": [{"url": SEOUL["uri"], "title": SEOUL["title"]}]}
    start = len(FIRST_TEXT)
    citation = {"url": TOKYO["uri"], "start_index": start, "end_index": start + 7}
    image = {"type": "image_url", "image_url": {"url": f"data:image/webp;base64,{IMAGE_DATA}"}}
    deltas = [
        {"executed_tools": [tool]},
        {"executed_tools": [tool | {"output": "비", "search_results": results}]},
        {"content": FIRST_TEXT},
        {"content": SECOND_TEXT},
        {"images": [image]},
        {"annotations": [{"type": "url_citation", "url_citation": citation}]},
    ]
    return b"".join([*map(encode_chat_chunk, deltas), encode_chat_chunk({}, "stop"), DONE_FRAME])


def list_cited_texts(message):
    """Returns each citation's URL and the text that it selects, or None if it has no position."""
    return [
        (
            citation.get("url"),
            message["content"][citation["contentIndex"]]["text"][
                citation["start"] : citation["end"]
            ]
            if "contentIndex" in citation
            else None,
        )
        for citation in message.get("citations", ())
    ]
