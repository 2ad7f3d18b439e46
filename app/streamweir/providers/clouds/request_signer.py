"""A cloud's SDK builds and signs each request; the gateway's own pool then sends it."""

import asyncio
import os
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.clouds.config import CloudConfig, SignFunction
from streamweir.providers.provider import PreparedRequest, SignedRequest

# The SDKs would add these as headers to a cloud's requests. They are for the vendors' own hosts.
_VENDOR_VARIABLES: Final = (
    "ANTHROPIC_CUSTOM_HEADERS",
    "OPENAI_CUSTOM_HEADERS",
    "OPENAI_ORG_ID",
    "OPENAI_PROJECT_ID",
)
_SECRET_HEADERS: Final = ("authorization", "x-amz-security-token")
_TRANSIENT_ERROR_TYPES: Final = frozenset(
    {"TransportError", "APIConnectionError", "EndpointConnectionError", "ReadTimeoutError"}
)


def create_request_signer(
    cloud_config: CloudConfig, headers: Mapping[str, str]
) -> "CloudRequestSigner | None":
    """Returns None for an API that only its cloud serves, if a key replaces the signature."""
    if cloud_config.api_key and not ADAPTERS[cloud_config.api].vendor_host:
        return None
    return CloudRequestSigner(cloud_config, headers)


class CloudRequestSigner:
    """Imports, signing and token refreshes all block, so they run in a dedicated thread."""

    def __init__(self, cloud_config: CloudConfig, headers: Mapping[str, str]) -> None:
        self._cloud_config, self._headers = cloud_config, headers
        self._executor = ThreadPoolExecutor(1, f"streamweir-{cloud_config.cloud}")
        self._sign_function: SignFunction | None = None
        # SigV4 with a fixed key does no I/O, and takes less time than a switch to the thread.
        self._has_static_credentials = not ADAPTERS[cloud_config.api].vendor_host and all(
            map(cloud_config.variables.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
        )
        # The latest tokens, which an error from the cloud may quote.
        self.secrets: deque[str] = deque(maxlen=64)

    async def sign(self, model: str, prepared: PreparedRequest) -> SignedRequest:
        loop = asyncio.get_running_loop()
        try:
            if self._has_static_credentials and self._sign_function and not prepared.is_large:
                request = self._sign_blocking(model, prepared)
            else:
                request = await loop.run_in_executor(
                    self._executor, self._sign_blocking, model, prepared
                )
        except Exception as error:
            # Credential providers raise arbitrary exceptions, whose text may contain a secret.
            error_type = type(error).__name__
            message = f"No {self._cloud_config.cloud} credentials could be obtained ({error_type})."
            if error_type in _TRANSIENT_ERROR_TYPES:
                raise GatewayError("upstream_error", message) from None
            raise GatewayError("authentication", message) from None
        for name in _SECRET_HEADERS:
            secret = request.headers.get(name, "").removeprefix("Bearer ")
            if secret and not secret.startswith("AWS4-") and secret not in self.secrets:
                self.secrets.append(secret)
        return request

    def _sign_blocking(self, model: str, prepared: PreparedRequest) -> SignedRequest:
        if self._sign_function is None:
            for name in _VENDOR_VARIABLES:
                os.environ.pop(name, None)
            from streamweir.providers.clouds.signers import SIGNER_FACTORIES

            self._sign_function = SIGNER_FACTORIES[self._cloud_config.cloud](self._cloud_config)
        # Added before signing, since a SigV4 signature covers the headers.
        return self._sign_function(
            model, replace(prepared, headers={**self._headers, **prepared.headers})
        )
