"""Anthropic responses with a search, citations and images, whose fields the test chooses."""

from tests.support.provider_tool_streams import build_anthropic_body

SEARCH_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}


def build_search_blocks(query, *sources, encrypted_content="opaque"):
    """Each source is a (url, title) pair."""
    results = [
        {
            "type": "web_search_result",
            "url": url,
            "title": title,
            "encrypted_content": encrypted_content,
        }
        for url, title in sources
    ]
    return [
        {**SEARCH_CALL, "input": {"query": query}},
        {"type": "web_search_tool_result", "tool_use_id": SEARCH_CALL["id"], "content": results},
    ]


def build_text_block(text, *sources):
    location = {"type": "web_search_result_location", "cited_text": "…", "encrypted_index": "index"}
    citations = [{**location, "url": url, "title": title} for url, title in sources]
    return {"type": "text", "text": text, **({"citations": citations} if citations else {})}


def build_image_block(media_type, data):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def build_response_body(*blocks):
    return build_anthropic_body(blocks, usage={"input_tokens": 12, "output_tokens": 34})
