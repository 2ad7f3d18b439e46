"""Provider streams with given usage objects, and PDFs with given pages."""

import base64
import struct
import zlib

from tests.support.response_builders import (
    TextSpec,
    build_frames,
    encode_chat_chunk,
    encode_frame,
    encode_gemini_chunk,
    encode_named_frame,
)

ANSWER = "x" * 400


def build_anthropic_stream(first_usage, *later_usages):
    start = encode_named_frame("message_start", message={"id": "msg_1", "usage": first_usage})
    content = build_frames("anthropic-messages", TextSpec(ANSWER))[1:-2]
    stop = {"stop_reason": "end_turn"}
    deltas = [
        encode_named_frame("message_delta", delta=stop, usage=usage) for usage in later_usages
    ]
    return b"".join([start, *content, *deltas, encode_named_frame("message_stop")])


def build_chat_stream(*usages, **fields):
    content = encode_frame({"id": "c1", "choices": [{"delta": {"content": ANSWER}}], **fields})
    chunks = [encode_frame({"choices": [], "usage": usage, **fields}) for usage in usages]
    return b"".join([content, encode_chat_chunk({}, "stop"), *chunks, b"data: [DONE]\n\n"])


def build_responses_stream(usage, items=(), **fields):
    content = build_frames("openai-responses", TextSpec(ANSWER))[:-1]
    done = [
        encode_named_frame("response.output_item.done", output_index=index, item=item)
        for index, item in enumerate(items, 1)
    ]
    response = {"status": "completed", "usage": usage, "output": items, **fields}
    return b"".join([*content, *done, encode_named_frame("response.completed", response=response)])


def build_gemini_stream(*usages, grounding=None):
    first = encode_frame({"candidates": [{"groundingMetadata": grounding}]})
    chunks = [encode_gemini_chunk(usageMetadata=usage) for usage in usages[:-1]]
    last = encode_gemini_chunk(finish="STOP", usageMetadata=usages[-1])
    return b"".join([first, encode_gemini_chunk({"text": ANSWER}), *chunks, last])


def _build_stream_object(data, fields=b""):
    compressed = zlib.compress(data, 1)
    header = b"<<%b/Filter/FlateDecode/Length %d>>" % (fields, len(compressed))
    return header + b"stream\n" + compressed + b"\nendstream"


def build_pdf(page_count, content=b"", padding=b""):
    """Every page draws `content`. The page objects are in a compressed object stream."""
    page_numbers = range(7, 7 + page_count)
    page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 3 0 R>> "
    children = b" ".join(b"%d 0 R" % number for number in page_numbers)
    index = b"".join(b"%d %d " % (number, (number - 7) * len(page)) for number in page_numbers)
    font = b"<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%b]/Resources%b>>" % (page_count, children, font),
        _build_stream_object(content),
        _build_stream_object(padding),
        _build_stream_object(
            index + page * page_count, b"/Type/ObjStm/N %d/First %d" % (page_count, len(index))
        ),
    ]
    pdf, entries = b"%PDF-1.5\n", [(0, 0, 65535)]
    for number, body in enumerate(objects, 1):
        entries.append((1, len(pdf), 0))
        pdf += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    entries += [(1, len(pdf), 0), *((2, 5, position) for position in range(page_count))]
    table = b"".join(struct.pack(">BIH", *entry) for entry in entries)
    xref = _build_stream_object(table, b"/Type/XRef/W[1 4 2]/Size %d/Root 1 0 R" % len(entries))
    return pdf + b"6 0 obj\n%b\nendobj\nstartxref\n%d\n%%%%EOF\n" % (xref, len(pdf))


def build_text_content(line_count):
    """Returns page content with 100 characters in each line."""
    lines = (b"(%05d%b) '" % (index, b" word" * 19) for index in range(line_count))
    return b"BT /F1 0.5 Tf 0.6 TL 10 780 Td %b ET" % b" ".join(lines)


def build_document(data, mime_type="application/pdf"):
    return {"type": "document", "mimeType": mime_type, "data": base64.b64encode(data).decode()}


def build_messages(*blocks):
    return [{"role": "user", "content": [{"type": "text", "text": "Summarize."}, *blocks]}]
