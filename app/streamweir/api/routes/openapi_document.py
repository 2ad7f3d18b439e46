"""The OpenAPI document, which is generated from all routers."""

import json
from functools import lru_cache
from urllib.parse import quote

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.responses import build_json_response
from streamweir.api.routes.registry import list_documented_routes

router = APIRouter(include_in_schema=False)


# Not async, so that FastAPI runs it in a thread: the first request builds the document.
@router.get("/openapi.json")
def get_openapi_document(request: Request) -> Response:
    return build_json_response(encode_openapi_document(request.scope.get("root_path", "")))


# Bounded, because a mount path with a parameter lets clients choose `root_path`.
@lru_cache(maxsize=8)
def encode_openapi_document(root_path: str = "") -> bytes:
    """`root_path` is the prefix under which the gateway is mounted."""
    # Imported here, so that a request for another route does not build the examples.
    from streamweir.api.openapi.document import build_document

    document = build_document(list_documented_routes())
    if root_path:
        document["servers"] = [{"url": quote(root_path)}]
    return json.dumps(document, indent=2).encode() + b"\n"
