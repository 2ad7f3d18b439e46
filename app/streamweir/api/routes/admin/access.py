"""Creates the routers under `/admin`, which serve only requests with admin access."""

from fastapi import APIRouter, Depends
from starlette.requests import Request

from streamweir.api.dependencies import ADMIN_PREFIX, REQUEST_STATE_KEY
from streamweir.api.openapi import AUTHENTICATION_ERRORS, describe_errors
from streamweir.common.errors import GatewayError


def create_admin_router() -> APIRouter:
    return APIRouter(
        prefix=ADMIN_PREFIX,
        tags=["Administration"],
        responses=describe_errors(*AUTHENTICATION_ERRORS),
        dependencies=[Depends(_require_admin_access)],
    )


async def _require_admin_access(request: Request) -> None:
    """Fails closed if the router matches a path that `Authenticator` read differently."""
    if not request.scope[REQUEST_STATE_KEY].has_admin_access:
        raise GatewayError("permission", "This route needs the admin key.")
