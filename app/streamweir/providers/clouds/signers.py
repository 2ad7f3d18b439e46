"""Each cloud's URL, body and credentials, from its SDK. Everything here may block."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final
from urllib.parse import quote

import httpx2
import msgspec

from streamweir.common.offload import encode_incrementally
from streamweir.providers.adapters.registry import ADAPTERS, COMMON_HEADERS
from streamweir.providers.clouds.config import CloudConfig, SignFunction
from streamweir.providers.provider import PreparedRequest, SignedRequest
from streamweir.settings.providers import Cloud

_AZURE_SCOPE: Final = "https://cognitiveservices.azure.com/.default"
_GOOGLE_SCOPES: Final = ["https://www.googleapis.com/auth/cloud-platform"]
_TOKEN_TIMEOUT_SECONDS: Final = 20
# Name prefixes.
_SIGV4_HEADERS: Final = ("content-type", "x-amz")
# The body fields from which the SDKs derive a URL.
_ROUTING_FIELDS: Final = ("model", "stream")


def _create_capture_client() -> httpx2.Client:
    """A client without I/O, used to capture the request that an SDK builds."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200))
    return httpx2.Client(transport=transport, trust_env=False)


def _build_request(
    sdk: Any, path: str, headers: Mapping[str, str], **payload: Any
) -> SignedRequest:
    options = {"headers": {**COMMON_HEADERS, **headers}}
    request = sdk.post(path, cast_to=httpx2.Response, options=options, **payload).request
    return SignedRequest(str(request.url), dict(request.headers), request.content)


def _build_token_request(
    sdk: Any, path: str, prepared: PreparedRequest, headers: Mapping[str, str]
) -> SignedRequest:
    """For credentials that do not cover the body, which the SDK would encode holding the GIL."""
    body = dict(prepared.body)
    routing_fields = {name: body.pop(name) for name in _ROUTING_FIELDS if name in body}
    request = _build_request(sdk, path, headers, body=routing_fields)
    return request._replace(body=_encode_body(msgspec.json.decode(request.body) | body, prepared))


def _encode_body(body: Mapping[str, Any], prepared: PreparedRequest) -> bytes:
    return encode_incrementally(body) if prepared.is_large else msgspec.json.encode(body)


def _create_azure_signer(cloud_config: CloudConfig) -> SignFunction:
    import openai

    root_url, key = (
        cloud_config.base_url.removesuffix("/v1").removesuffix("/openai"),
        cloud_config.api_key,
    )
    token_provider = None if key else _create_entra_token_provider(cloud_config)
    sdk: openai.OpenAI
    if not cloud_config.api_version:
        sdk = openai.OpenAI(
            base_url=f"{root_url}/openai/v1",
            api_key=key or token_provider,
            http_client=_create_capture_client(),
        )
    else:
        is_token = key == cloud_config.variables.get("AZURE_OPENAI_AD_TOKEN")
        sdk = openai.AzureOpenAI(
            azure_endpoint=root_url,
            api_version=cloud_config.api_version,
            api_key=None if is_token else key,
            azure_ad_token=key if is_token else None,
            azure_ad_token_provider=token_provider,
            http_client=_create_capture_client(),
        )
    path = ADAPTERS[cloud_config.api].build_stream_url("", "")
    return lambda _, prepared: _build_token_request(sdk, path, prepared, prepared.headers)


def _create_entra_token_provider(cloud_config: CloudConfig) -> Callable[[], str]:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    # azure-identity reads only the process's environment, not .env.
    for name, value in cloud_config.variables.items():
        if name.startswith("AZURE_"):
            os.environ[name] = value
    credential = DefaultAzureCredential(read_timeout=_TOKEN_TIMEOUT_SECONDS, retry_total=0)
    return get_bearer_token_provider(credential, _AZURE_SCOPE)


def _create_bedrock_signer(cloud_config: CloudConfig) -> SignFunction:
    # Anthropic's Messages API is served by Bedrock Mantle, whose requests its SDK builds.
    if ADAPTERS[cloud_config.api].vendor_host == "anthropic":
        return _create_mantle_signer(cloud_config)
    return _create_sigv4_signer(cloud_config)


def _create_sigv4_signer(cloud_config: CloudConfig) -> SignFunction:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    adapter, credentials = ADAPTERS[cloud_config.api], _load_aws_credentials(cloud_config)

    def sign(model: str, prepared: PreparedRequest) -> SignedRequest:
        url = adapter.build_stream_url(cloud_config.base_url, model)
        body = _encode_body(prepared.body, prepared)
        headers = {**COMMON_HEADERS, **adapter.headers, **prepared.headers}
        # A proxy may rewrite any other header, which would invalidate the signature.
        signed_headers = {
            name: value for name, value in headers.items() if name.startswith(_SIGV4_HEADERS)
        }
        request = AWSRequest("POST", url, signed_headers, body)
        auth = SigV4Auth(credentials.get_frozen_credentials(), "bedrock", cloud_config.region)
        auth.add_auth(request)
        headers |= {name.lower(): value for name, value in request.headers.items()}
        return SignedRequest(url, headers, body)

    return sign


def _load_aws_credentials(cloud_config: CloudConfig) -> Any:
    from botocore.credentials import Credentials
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    # Passed explicitly, since botocore does not read .env.
    get_variable = cloud_config.variables.get
    key_id, secret = get_variable("AWS_ACCESS_KEY_ID"), get_variable("AWS_SECRET_ACCESS_KEY")
    if key_id and secret:
        return Credentials(key_id, secret, get_variable("AWS_SESSION_TOKEN"))
    if (credentials := Session(profile=get_variable("AWS_PROFILE")).get_credentials()) is None:
        raise NoCredentialsError
    return credentials


def _create_mantle_signer(cloud_config: CloudConfig) -> SignFunction:
    import anthropic

    # Passed explicitly, since the SDK does not read .env.
    get_variable = ({} if cloud_config.api_key else cloud_config.variables).get
    sdk = anthropic.AnthropicBedrockMantle(
        base_url=cloud_config.base_url,
        aws_region=cloud_config.region,
        api_key=cloud_config.api_key,
        aws_access_key=get_variable("AWS_ACCESS_KEY_ID"),
        aws_secret_key=get_variable("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=get_variable("AWS_SESSION_TOKEN"),
        aws_profile=get_variable("AWS_PROFILE"),
        http_client=_create_capture_client(),
        max_retries=0,
        open_telemetry=False,
    )

    def sign(model: str, prepared: PreparedRequest) -> SignedRequest:
        model_id = f"anthropic.{model}" if model.startswith("claude-") else model
        content = _encode_body({**prepared.body, "model": model_id}, prepared)
        return _build_request(sdk, "/v1/messages", prepared.headers, content=content)

    return sign


def _create_vertex_signer(cloud_config: CloudConfig) -> SignFunction:
    get_token = None if cloud_config.api_key else _create_google_token_provider(cloud_config)

    def build_headers(prepared: PreparedRequest) -> dict[str, str]:
        return {
            **prepared.headers,
            "authorization": f"Bearer {get_token() if get_token else cloud_config.api_key}",
        }

    root_url = cloud_config.base_url.removesuffix("/v1")
    adapter = ADAPTERS[cloud_config.api]
    # Anthropic's models need a different URL and body on Vertex, which its SDK builds.
    if adapter.vertex_publisher != "anthropic":
        location_path = (
            f"projects/{quote(cloud_config.project, ':')}/locations/{cloud_config.region}"
        )
        base_url = f"{root_url}/v1beta1/{location_path}"
        if adapter.vertex_publisher:
            base_url += f"/publishers/{adapter.vertex_publisher}"
        return lambda model, prepared: SignedRequest(
            adapter.build_stream_url(base_url, model),
            {**COMMON_HEADERS, **adapter.headers, **build_headers(prepared)},
            _encode_body(prepared.body, prepared),
        )
    import anthropic

    sdk = anthropic.AnthropicVertex(
        base_url=f"{root_url}/v1",
        region=cloud_config.region,
        project_id=cloud_config.project,
        http_client=_create_capture_client(),
        open_telemetry=False,
    )
    return lambda _, prepared: _build_token_request(
        sdk, "/v1/messages", prepared, build_headers(prepared)
    )


def _create_google_token_provider(cloud_config: CloudConfig) -> Callable[[], str]:
    import google.auth
    from google.auth.transport.requests import Request

    if key_file := cloud_config.variables.get("GOOGLE_APPLICATION_CREDENTIALS"):
        # google-auth reads only the process's environment, not .env.
        os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = key_file
    credentials: Any = google.auth.default(scopes=_GOOGLE_SCOPES)[0]
    request = partial(Request(), timeout=_TOKEN_TIMEOUT_SECONDS)

    def get_token() -> str:
        if not credentials.valid:
            credentials.refresh(request)
        return str(credentials.token)

    return get_token


SIGNER_FACTORIES: Final[Mapping[Cloud, Callable[[CloudConfig], SignFunction]]] = {
    "azure": _create_azure_signer,
    "bedrock": _create_bedrock_signer,
    "vertex": _create_vertex_signer,
}
