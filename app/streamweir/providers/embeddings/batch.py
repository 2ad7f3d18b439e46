"""One embedding request to a provider: sending it, and reading and validating its response."""

import asyncio
from dataclasses import dataclass, field
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.embeddings.formats import EmbeddingFormat
from streamweir.providers.embeddings.request import EmbeddingInputs, EmbeddingOptions
from streamweir.providers.embeddings.vectors import VectorExtractor, build_malformed_error
from streamweir.providers.error_classifier import classify_error_payload
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.token_counts import TokenCounts, parse_object
from streamweir.providers.token_estimator import estimate_tokens_from_bytes
from streamweir.providers.transport import Transport, UpstreamResponse, read_error_response
from streamweir.settings import Settings

# Added to `limits.response_bytes` for each input: 4,096 indented floats fit.
_MAX_BYTES_PER_INPUT: Final = 128 * 1024


@dataclass(slots=True)
class EmbeddingBatch:
    embedding_format: EmbeddingFormat
    inputs: EmbeddingInputs
    options: EmbeddingOptions
    response: UpstreamResponse | None = None
    # Whether the provider may be processing the request, and therefore billing for it.
    is_billable: bool = False
    dimension_count: int = 0
    _counts: TokenCounts = field(default_factory=TokenCounts)

    async def fetch_vectors(
        self, transport: Transport, target: Target, settings: Settings
    ) -> list[bytes]:
        """Returns the JSON of each input's vector, or raises `GatewayError`."""
        prepared = self.embedding_format.prepare_request(target.model, self.inputs, self.options)
        max_bytes = settings.limits.response_bytes + len(self.inputs) * _MAX_BYTES_PER_INPUT
        extractor = VectorExtractor(self.options.encoding, max_bytes)
        timeouts, clock = settings.timeouts, asyncio.get_running_loop().time
        timeout_setting = "first_content"

        def on_bytes(chunk: bytes) -> bool:
            nonlocal timeout_setting
            if not timeout.expired():
                timeout_setting = "idle"
                timeout.reschedule(clock() + timeouts.idle)
            extractor.feed(chunk)
            return False

        try:
            async with asyncio.timeout(timeouts.first_content) as timeout:
                response = await self._open_response(transport, target, prepared)
                await response.consume(on_bytes)
        except TimeoutError:
            limit = f"{getattr(timeouts, timeout_setting):g} s (timeouts.{timeout_setting})"
            raise GatewayError("timeout", f"The provider sent nothing for {limit}.") from None
        except GatewayError:
            self.is_billable = self.response is not None and self.response.status < 300
            raise
        finally:
            if self.response:
                self.response.close()
        return self._order_vectors(extractor)

    def get_token_counts(self) -> TokenCounts:
        """Estimates a count that the provider has not reported, since it is still billed."""
        if self._counts.input is None and self.is_billable:
            self._counts.input = sum(
                estimate_tokens_from_bytes(len(item.encode()))
                if isinstance(item, str)
                else len(item)
                for item in self.inputs
            )
            self._counts.is_estimated = True
        return self._counts if self.is_billable else TokenCounts()

    async def _open_response(
        self, transport: Transport, target: Target, prepared: PreparedRequest
    ) -> UpstreamResponse:
        self.response = response = await transport.open(target, prepared, self._on_sent)
        if response.status < 300:
            return response
        self.is_billable = False
        error = (await read_error_response(response)).info
        alternate_target = ADAPTERS[target.provider.api].find_alternate_target(target, error)
        if alternate_target is None:
            raise GatewayError.from_info(error)
        response.close()
        return await self._open_response(transport, alternate_target, prepared)

    def _on_sent(self) -> None:
        self.is_billable = True

    def _order_vectors(self, extractor: VectorExtractor) -> list[bytes]:
        envelope, input_count = parse_object(extractor.decode_envelope()), len(self.inputs)
        if envelope.get("error") and not extractor.vectors:
            # Some hosts report a rejection with status 200.
            self.is_billable = False
            raise classify_error_payload(envelope)
        self._counts = self.embedding_format.parse_usage(envelope)
        pairs = self.embedding_format.index_vectors(envelope)
        vectors_by_input = {
            input_index: extractor.vectors[vector_index]
            for input_index, vector_index in pairs
            if type(input_index) is int
            and type(vector_index) is int
            and 0 <= vector_index < len(extractor.vectors)
        }
        if len(pairs) != input_count or vectors_by_input.keys() != set(range(input_count)):
            raise build_malformed_error(f"lacks one vector for each of {input_count} inputs")
        self.dimension_count = max(extractor.dimensions)
        if len(extractor.dimensions) > 1 or not self.dimension_count:
            raise build_malformed_error("has empty vectors, or vectors of different lengths")
        if self.options.dimensions not in (None, self.dimension_count):
            raise GatewayError(
                "invalid_request",
                f"The model ignored `dimensions` = {self.options.dimensions} and returned "
                f"{self.dimension_count} dimensions.",
            )
        return [vectors_by_input[index] for index in range(input_count)]
