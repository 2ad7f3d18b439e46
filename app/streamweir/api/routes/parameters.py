"""FastAPI parameters and dependencies that the routes share."""

from functools import partial
from typing import Annotated, Final, NoReturn

from fastapi import Depends, Path
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, BeforeValidator
from starlette.requests import Request

from streamweir.api.dependencies import get_runtime, require_caller
from streamweir.api.request_parser import parse_query
from streamweir.common.errors import GatewayError
from streamweir.common.validation_messages import validate_model
from streamweir.gateway.request_context import Caller
from streamweir.runtime import Runtime


# The dependencies are async, because FastAPI would run a plain function in a thread.
async def _resolve_runtime(request: Request) -> Runtime:
    return get_runtime(request)


async def _resolve_caller(request: Request) -> Caller:
    return require_caller(request)


async def _check_query(request: Request) -> None:
    parse_query(request)


CurrentRuntime = Annotated[Runtime, Depends(_resolve_runtime)]
CurrentCaller = Annotated[Caller, Depends(_resolve_caller)]
ResourceId = Annotated[str, Path(alias="id", min_length=1)]
# Rejects conflicting duplicates and invalid UTF-8, both of which FastAPI accepts silently.
STRICT_QUERY: Final = Depends(_check_query)


def build_query_validator(model: type[BaseModel]) -> BeforeValidator:
    """Gives a query model the error messages of a body, which suggest the closest field name."""
    # FastAPI builds each field with this config, and would log warnings if that were deferred.
    model.model_config["defer_build"] = False
    return BeforeValidator(partial(validate_model, model))


async def handle_validation_error(_: Request, error: Exception) -> NoReturn:
    """Replaces FastAPI's 422 with a 400, which `ErrorHandlerMiddleware` encodes."""
    assert isinstance(error, RequestValidationError)
    sentences = (f"`{issue['loc'][-1]}` is invalid: {issue['msg']}." for issue in error.errors())
    raise GatewayError("invalid_request", " ".join(sentences)) from None
