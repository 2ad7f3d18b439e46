"""The operator's routes. Each module creates its router with `access.create_admin_router`."""

from typing import Final

from fastapi import APIRouter

from streamweir.api.routes.admin import keys, providers, requests, streams, usage

router: Final = APIRouter()
router.routes += [
    route
    for module in (keys, streams, providers, usage, requests)
    for route in module.router.routes
]
