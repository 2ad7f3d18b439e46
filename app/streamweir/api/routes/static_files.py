"""The playground, the console, the JavaScript module and the Swagger UI page."""

import hashlib
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Final

from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response

_STATIC_DIRECTORY: Final = Path(__file__).parents[1] / "static"
_IMPORT_PATTERN: Final = re.compile(r'^import \{[^}]*\} from "(.+)";\n', re.MULTILINE)
_EXPORT_PATTERN: Final = re.compile(r"^export ", re.MULTILINE)
_MEDIA_TYPES: Final = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    # The registered media type of `.ts` is MPEG video.
    ".ts": "text/plain",
}
_CONTENT_SECURITY_POLICY: Final = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no Trusted Types policy, the browser rejects every assignment of a string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS: Final = {
    "cache-control": "no-cache",
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
# The URLs are relative, so that the page also works under a mount prefix.
_DOCS_PAGE: Final = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>streamweir API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="reference"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
_DOCS_SCRIPT: Final = (
    'SwaggerUIBundle({url: "openapi.json", dom_id: "#reference", deepLinking: true});'
)
_DOCS_ASSETS: Final = {"swagger-ui.css": "text/css", "swagger-ui-bundle.js": "text/javascript"}
_DOCS_HEADERS: Final = {
    # Users enter keys on this page, so the policy blocks requests to every other origin.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def get_playground_page(request: Request) -> Response:
    return _build_file_response(request, _list_page_files("playground")["index.html"])


@router.api_route("/playground/{name}", methods=["GET", "HEAD"])
async def get_playground_asset(request: Request, name: str) -> Response:
    return _build_asset_response(request, "playground", name)


@router.api_route("/console", methods=["GET", "HEAD"])
async def get_console_page(request: Request) -> Response:
    return _build_file_response(request, _list_page_files("console")["index.html"])


@router.api_route("/console/", methods=["GET", "HEAD"])
async def redirect_to_console_page() -> Response:
    # The page's relative URLs resolve only from `/console`.
    return RedirectResponse("../console")


@router.api_route("/console/{name}", methods=["GET", "HEAD"])
async def get_console_asset(request: Request, name: str) -> Response:
    return _build_asset_response(request, "console", name)


@router.api_route("/streamweir.js", methods=["GET", "HEAD"])
async def get_javascript_module(request: Request) -> Response:
    return _build_file_response(request, _STATIC_DIRECTORY / "streamweir.js")


@router.api_route("/streamweir.d.ts", methods=["GET", "HEAD"])
async def get_type_declarations(request: Request) -> Response:
    return _build_file_response(request, _STATIC_DIRECTORY / "streamweir.d.ts")


@router.get("/docs")
async def get_docs_page() -> Response:
    return HTMLResponse(_DOCS_PAGE, headers=_DOCS_HEADERS)


@router.get("/docs/{name}")
def get_docs_asset(name: str) -> Response:
    if name == "start.js":
        return Response(_DOCS_SCRIPT, headers=_DOCS_HEADERS, media_type="text/javascript")
    if name not in _DOCS_ASSETS:
        raise HTTPException(404)
    file = files("fastapi_offline") / "static" / name
    return FileResponse(str(file), headers=_DOCS_HEADERS, media_type=_DOCS_ASSETS[name])


@cache
def _list_page_files(directory_name: str) -> dict[str, Path]:
    """Indexed by file name, so that no path is built from request data."""
    paths = (_STATIC_DIRECTORY / directory_name).iterdir()
    return {file.name: file for file in paths if file.suffix in _MEDIA_TYPES}


def _build_asset_response(request: Request, directory_name: str, name: str) -> Response:
    page_files = _list_page_files(directory_name)
    if name == "index.html" or name not in page_files:
        raise HTTPException(404)
    return _build_file_response(request, page_files[name])


def _build_file_response(request: Request, file: Path) -> Response:
    content, etag = _load_file(file)
    headers = {**_HEADERS, "etag": etag}
    # A substring test: a compressing proxy marks the ETag as weak, and a client may list several.
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[file.suffix])


@cache
def _load_file(file: Path) -> tuple[bytes, str]:
    text = _bundle_module(file, set()) if file.name == "streamweir.js" else file.read_text("utf-8")
    content = text.encode()
    return content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'


def _bundle_module(file: Path, included: set[Path]) -> str:
    """Inlines the imports of `file` recursively, so that users can save the module as one file."""

    def inline_import(statement: re.Match[str]) -> str:
        imported = file.parent / statement[1]
        if imported in included:
            return ""
        included.add(imported)
        return _EXPORT_PATTERN.sub("", _bundle_module(imported, included)) + "\n"

    return _IMPORT_PATTERN.sub(inline_import, file.read_text("utf-8"))
