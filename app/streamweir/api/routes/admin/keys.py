"""Lists, creates, changes, rotates and revokes keys."""

from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import Path, Query
from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.openapi import BODY_ERRORS, describe_errors, describe_request
from streamweir.api.request_parser import read_body
from streamweir.api.responses import build_json_response
from streamweir.api.routes.admin.access import create_admin_router
from streamweir.api.routes.parameters import STRICT_QUERY, CurrentRuntime, build_query_validator
from streamweir.common.validation_messages import validate_model
from streamweir.gateway.key_administration import KeyAdministration
from streamweir.runtime import Runtime
from streamweir.stream.admin import KeyInfo, KeyList, KeyQuery, KeySecret, KeySettings, NewKey

KeyName = Annotated[str, Path(min_length=1)]

router = create_admin_router()


@router.get(
    "/keys",
    operation_id="listKeys",
    summary="List the keys",
    response_model=KeyList,
    response_description="The keys of the database and of the configuration.",
    responses=describe_errors(400, 503),
    dependencies=[STRICT_QUERY],
)
async def list_keys(
    query: Annotated[KeyQuery, Query(), build_query_validator(KeyQuery)], runtime: CurrentRuntime
) -> Response:
    page, total = await _create_administration(runtime).list_keys(query)
    return _build_response({"data": page, "total": total})


@router.post(
    "/keys",
    operation_id="createKey",
    summary="Create a key",
    status_code=201,
    response_model=KeySecret,
    response_description="The key, of which the gateway stores only a hash.",
    responses=describe_errors(*BODY_ERRORS, 409, 503),
    openapi_extra=describe_request(NewKey),
)
async def create_key(request: Request, runtime: CurrentRuntime) -> Response:
    body = await read_body(request, partial(validate_model, NewKey))
    secret = await _create_administration(runtime).create_key(body)
    await runtime.key_follower.wait_for_poll(is_urgent=True)
    return build_json_response(secret, 201)


@router.get(
    "/keys/{name}",
    operation_id="getKey",
    summary="Look up a key",
    response_model=KeyInfo,
    response_description="The key's settings.",
    responses=describe_errors(404, 503),
)
async def get_key(name: KeyName, runtime: CurrentRuntime) -> Response:
    return _build_response(await _create_administration(runtime).describe_key(name))


@router.patch(
    "/keys/{name}",
    operation_id="updateKey",
    summary="Change a key's settings",
    response_model=KeyInfo,
    response_description="The key's new settings.",
    responses=describe_errors(*BODY_ERRORS, 404, 409, 503),
    openapi_extra=describe_request(KeySettings),
)
async def update_key(name: KeyName, request: Request, runtime: CurrentRuntime) -> Response:
    body = await read_body(request, partial(validate_model, KeySettings))
    description = await _create_administration(runtime).update_key(name, body)
    await runtime.key_follower.wait_for_poll(is_urgent=True)
    return _build_response(description)


@router.delete(
    "/keys/{name}",
    operation_id="revokeKey",
    summary="Revoke a key",
    status_code=204,
    response_description="The key is refused, and its streams end.",
    responses=describe_errors(404, 409, 503),
)
async def revoke_key(name: KeyName, runtime: CurrentRuntime) -> Response:
    await _create_administration(runtime).revoke_key(name)
    await runtime.key_follower.wait_for_poll(is_urgent=True)
    return Response(status_code=204)


@router.post(
    "/keys/{name}/rotate",
    operation_id="rotateKey",
    summary="Replace a key's secret",
    response_model=KeySecret,
    response_description="The new key. Settings, sessions and open streams are kept.",
    responses=describe_errors(404, 409, 503),
)
async def rotate_key(name: KeyName, runtime: CurrentRuntime) -> Response:
    secret = await _create_administration(runtime).rotate_key(name)
    await runtime.key_follower.wait_for_poll(is_urgent=True)
    return build_json_response(secret)


def _create_administration(runtime: Runtime) -> KeyAdministration:
    return KeyAdministration(runtime.key_store, runtime.snapshot.settings)


def _build_response(body: Any) -> Response:
    return build_json_response(msgspec.json.encode(body))
