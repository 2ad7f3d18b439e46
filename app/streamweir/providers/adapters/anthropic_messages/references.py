"""Makes the citations, callers and tool references in a Messages body consistent with the body.

The API rejects a reference to a document, call or tool that the client has since removed.
"""

from collections.abc import Iterator

from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.stream.wire import JsonObject


def resolve_references(body: JsonObject, plan: RequestPlan) -> None:
    body["messages"] = _apply_signed_compaction(body["messages"])
    tool_names = {tool["name"] for tool in body.get("tools", ())}
    call_ids: set[str] = set()
    documents: list[JsonObject] = []
    page_count = 0
    for block in _iter_blocks(body["messages"]):
        block_type = block["type"]
        if block_type == "document":
            documents.append(block)
        elif block_type == "server_tool_use":
            call_ids.add(str(block.get("id")))
        elif block_type == "web_fetch_tool_result":
            page_count += "content" in parse_object(block.get("content"))
        elif block_type == "tool_search_tool_result":
            _remove_unknown_tools(parse_object(block.get("content")), tool_names)
        elif block_type == "text" and "citations" in block:
            _remove_unknown_documents(block, len(documents) + page_count)
        caller_id = parse_object(block.get("caller")).get("tool_id")
        if caller_id is not None and str(caller_id) not in call_ids:
            del block["caller"]
    _enable_citations(body, plan, documents)


def _iter_blocks(messages: list[JsonObject]) -> Iterator[JsonObject]:
    for message in messages:
        for block in message["content"]:
            yield block
            if block["type"] == "tool_result":
                yield from parse_objects(block["content"])


def _apply_signed_compaction(messages: list[JsonObject]) -> list[JsonObject]:
    """A signed compaction block must come first, in place of all that it summarizes."""
    for message_index in reversed(range(len(messages))):
        content = messages[message_index]["content"]
        for index in reversed(range(len(content))):
            if content[index]["type"] == "compaction" and content[index].get("signature"):
                first_message = {"role": "assistant", "content": content[index:]}
                return [first_message, *messages[message_index + 1 :]]
    return messages


def _remove_unknown_tools(result: JsonObject, tool_names: set[str]) -> None:
    if references := parse_objects(result.get("tool_references")):
        result["tool_references"] = [
            reference for reference in references if str(reference.get("tool_name")) in tool_names
        ]


def _remove_unknown_documents(block: JsonObject, document_count: int) -> None:
    citations = [
        citation
        for citation in block.pop("citations")
        if "document_index" not in citation or citation["document_index"] in range(document_count)
    ]
    if citations:
        block["citations"] = citations


def _enable_citations(body: JsonObject, plan: RequestPlan, documents: list[JsonObject]) -> None:
    """The API requires citations on all documents or none, and rejects them with a schema."""
    has_schema = plan.request.output_schema is not None
    is_requested = any("citations" in document for document in documents)
    if is_requested:
        reject_output_schema(plan)
    if has_schema or (documents and not is_requested):
        return
    fetch_tools = [tool for tool in body.get("tools", ()) if _is_web_fetch(tool)]
    for fields in documents + fetch_tools:
        fields["citations"] = {"enabled": True}


def reject_output_schema(plan: RequestPlan) -> None:
    """For a request in which Claude cites a document."""
    if plan.request.output_schema is not None:
        raise plan.build_unsupported_error(
            "outputSchema",
            "cannot enforce a schema while it cites a document",
            "Remove `citations` or `outputSchema`",
        )


def _is_web_fetch(tool: JsonObject) -> bool:
    return "type" in tool and tool["name"] == "web_fetch"
