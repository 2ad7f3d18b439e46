"""Prints the document: `python -m streamweir.api.openapi > openapi/openapi.json`."""

import sys

from streamweir.api.routes.openapi_document import encode_openapi_document

sys.stdout.buffer.write(encode_openapi_document())
