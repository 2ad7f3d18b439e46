"""Reports each provider's health."""

from starlette.responses import Response

from streamweir.api.responses import build_json_response
from streamweir.api.routes.admin.access import create_admin_router
from streamweir.api.routes.parameters import CurrentRuntime
from streamweir.stream.admin import ProviderHealthList

router = create_admin_router()


@router.get(
    "/providers",
    operation_id="listProviderHealth",
    summary="Report each provider's health",
    response_model=ProviderHealthList,
    response_description="From recent attempts. No request is sent to a provider.",
)
async def list_provider_health(runtime: CurrentRuntime) -> Response:
    return build_json_response(await runtime.cluster_status.list_providers())
