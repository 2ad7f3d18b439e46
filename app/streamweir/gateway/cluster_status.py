"""The live streams and the providers' health, over all replicas and workers."""

import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from itertools import islice
from operator import attrgetter
from typing import Final, Literal

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.provider_activity import MAX_RECENT_FAILURES, MAX_TEXT_CHARS
from streamweir.gateway.retries import ExpiringTargetSet
from streamweir.providers.provider import Provider
from streamweir.stream.admin import (
    LiveStream,
    LiveStreamList,
    ProviderHealth,
    ProviderHealthList,
    UnavailableModel,
)
from streamweir.stream.request import MAX_USER_CHARS

_MAX_LISTED_STREAMS: Final = 1000
_MAX_LISTED_MODELS: Final = 100
_CANCELLED_ERROR: Final = GatewayError("aborted", "The operator cancelled the stream.").info


class _ListStreams(msgspec.Struct, tag=True):
    key_name: str | None


class _CancelStream(msgspec.Struct, tag=True):
    stream_id: str


class _ListProviders(msgspec.Struct, tag=True):
    pass


_Query = _ListStreams | _CancelStream | _ListProviders
_decode_query: Final = msgspec.json.Decoder(_Query).decode


async def _query_no_peers(_: bytes) -> tuple[list[bytes], bool]:
    return [], True


class ClusterStatus:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # Returns the other processes' results of `answer_query`, and whether all of them replied.
        self.query_peers: Callable[[bytes], Awaitable[tuple[list[bytes], bool]]] = _query_no_peers

    async def list_streams(self, key_name: str | None) -> LiveStreamList:
        replies, is_complete = await self._query_all(_ListStreams(key_name))
        stream_lists = [
            LiveStreamList.model_validate_json(reply, extra="ignore") for reply in replies
        ]
        streams = [stream for stream_list in stream_lists for stream in stream_list.data]
        streams.sort(key=attrgetter("started_at"), reverse=True)
        return LiveStreamList(
            data=streams[:_MAX_LISTED_STREAMS],
            total=sum(stream_list.total for stream_list in stream_lists),
            is_complete=is_complete,
        )

    async def cancel_stream(self, stream_id: str) -> None:
        if self._gateway.active_streams.abort_for_operator(stream_id, _CANCELLED_ERROR):
            return
        replies, is_complete = await self._query_all(_CancelStream(stream_id))
        if b"true" in replies:
            return
        if not is_complete:
            message = (
                "Valkey (valkey_url) or a replica did not respond, so the stream may still run."
            )
            raise GatewayError("unavailable", message, retry_after_ms=1000)
        raise GatewayError("not_found", "No live stream has this id. It may have just ended.")

    async def list_providers(self) -> ProviderHealthList:
        replies, is_complete = await self._query_all(_ListProviders())
        reports: dict[str, list[ProviderHealth]] = {}
        for reply in replies:
            for report in ProviderHealthList.model_validate_json(reply, extra="ignore").data:
                reports.setdefault(report.name, []).append(report)
        return ProviderHealthList(
            data=list(map(_merge_reports, reports.values())), is_complete=is_complete
        )

    def answer_query(self, encoded_query: bytes) -> bytes:
        gateway = self._gateway
        match _decode_query(encoded_query):
            case _ListStreams(key_name):
                return self._list_local_streams(key_name).to_json()
            case _CancelStream(stream_id):
                was_live = gateway.active_streams.abort_for_operator(stream_id, _CANCELLED_ERROR)
                return msgspec.json.encode(was_live)
            case _:
                reports = map(self._build_report, gateway.snapshot.router.providers.values())
                return ProviderHealthList(data=list(reports), is_complete=True).to_json()

    async def _query_all(self, query: _Query) -> tuple[list[bytes], bool]:
        encoded_query = msgspec.json.encode(query)
        replies, is_complete = await self.query_peers(encoded_query)
        return [self.answer_query(encoded_query), *replies], is_complete

    def _list_local_streams(self, key_name: str | None) -> LiveStreamList:
        replica = f"{socket.gethostname()}:{os.getpid()}"
        streams = [
            (stream_id, stream, stream.kind)
            for stream_id, stream in self._gateway.active_streams.list_streams()
            if stream.kind and key_name in (None, stream.caller.name)
        ]
        data = [
            LiveStream(
                id=stream_id,
                kind=kind,
                key=stream.caller.name or None,
                model=stream.model[:MAX_TEXT_CHARS],
                user=(stream.caller.user or stream.caller.body_user)[:MAX_USER_CHARS] or None,
                request_id=stream.caller.request_id,
                started_at=datetime.fromtimestamp(stream.started_at, UTC),
                replica=replica,
            )
            for stream_id, stream, kind in islice(reversed(streams), _MAX_LISTED_STREAMS)
        ]
        return LiveStreamList(data=data, total=len(streams), is_complete=True)

    def _build_report(self, provider: Provider) -> ProviderHealth:
        """`_merge_reports` computes the status."""
        health, activity = self._gateway.services.target_health, self._gateway.provider_activity
        attempt_count, failure_count = activity.count_attempts(provider.name)
        targets_by_reason: dict[Literal["cooldown", "exhausted"], ExpiringTargetSet] = {
            "cooldown": health.in_cooldown,
            "exhausted": health.exhausted,
        }
        unavailable_models = [
            UnavailableModel(
                model=model[:MAX_TEXT_CHARS],
                reason=reason,
                until=datetime.fromtimestamp(round(time.time() + seconds), UTC),
            )
            for reason, targets in targets_by_reason.items()
            for model, seconds in targets.list_models(provider.name)[:_MAX_LISTED_MODELS]
        ]
        return ProviderHealth(
            name=provider.name,
            api=provider.api,
            status="idle",
            attempt_count=attempt_count,
            failure_count=failure_count,
            unavailable_models=unavailable_models,
            recent_failures=activity.list_failures(provider.name),
        )


def _merge_reports(reports: Sequence[ProviderHealth]) -> ProviderHealth:
    attempt_count = sum(report.attempt_count for report in reports)
    failure_count = sum(report.failure_count for report in reports)
    models = [model for report in reports for model in report.unavailable_models]
    latest_models = {
        (model.model, model.reason): model for model in sorted(models, key=attrgetter("until"))
    }
    failures = [failure for report in reports for failure in report.recent_failures]
    failures.sort(key=attrgetter("at"), reverse=True)
    return ProviderHealth(
        name=reports[0].name,
        api=reports[0].api,
        status=_classify_health(attempt_count, failure_count, bool(models)),
        attempt_count=attempt_count,
        failure_count=failure_count,
        unavailable_models=list(latest_models.values()),
        recent_failures=failures[:MAX_RECENT_FAILURES],
    )


def _classify_health(
    attempt_count: int, failure_count: int, has_unavailable_model: bool
) -> Literal["idle", "healthy", "degraded", "failing"]:
    if 2 * failure_count > attempt_count:
        return "failing"
    if has_unavailable_model or 20 * failure_count > attempt_count:
        return "degraded"
    return "healthy" if attempt_count else "idle"
