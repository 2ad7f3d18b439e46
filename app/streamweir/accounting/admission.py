"""The admission check that enforces a key's limits and opens each request's account."""

from collections.abc import Callable, Mapping

from streamweir.accounting.accounts import AccountManager
from streamweir.accounting.quotas import Quota
from streamweir.accounting.spans import SpanRecorder
from streamweir.accounting.usage_reporter import UsageReporter
from streamweir.common.errors import GatewayError
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.gateway.keys import REVOKED_KEY_ERROR
from streamweir.gateway.request_context import Caller, RequestContext
from streamweir.providers.provider import Target
from streamweir.stream import StreamRequest


class AdmissionController:
    def __init__(
        self, quotas: Mapping[str, Quota], accounts: AccountManager, reporter: UsageReporter
    ) -> None:
        # By key name. A key without limits has no quota.
        self.quotas = quotas
        self._accounts = accounts
        self._reporter = reporter

    def check_request(
        self,
        snapshot: ConfigSnapshot,
        caller: Caller,
        request: StreamRequest,
        targets: list[Target],
    ) -> StreamRequest:
        """The checks that do not need the translated request, which can be expensive to build."""
        if not caller.name:
            return request
        if not (key := snapshot.keys.by_name.get(caller.name)):
            # The key was removed after the request was authenticated.
            raise GatewayError.from_info(REVOKED_KEY_ERROR)
        try:
            if key.models is not None:
                snapshot.keys.check_models(caller.name, request, targets[0])
            if quota := self.quotas.get(caller.name):
                is_paid = quota.has_budget and _are_all_targets_paid(snapshot, targets)
                if rejection := quota.precheck_limits(is_paid=is_paid):
                    raise GatewayError.from_info(rejection)
            return snapshot.keys.restrict_provider_tools(caller.name, request)
        except GatewayError as error:
            self._reporter.count_limit_refusal(caller, error.info.code)
            raise

    async def admit(self, context: RequestContext) -> None:
        caller, reporter = context.caller, self._reporter
        try:
            context.snapshot.keys.check_body_tools(
                caller.name, context.targets[0], context.prepared.body
            )
            account = await self._accounts.open_account(context, self.quotas.get(caller.name))
        except GatewayError as error:
            reporter.count_limit_refusal(caller, error.info.code)
            raise
        context.account = account
        context.observers.append(account)
        if reporter.tracer:
            context.observers.append(SpanRecorder(context, reporter.record_span))

    def build_limit_precheck(
        self, snapshot: ConfigSnapshot, caller: Caller
    ) -> Callable[[str], None]:
        """Return a thread-safe function that raises if the key's limits now reject a model."""
        quota = self.quotas.get(caller.name)
        if quota is None:
            return lambda _: None
        free_rejection = quota.precheck_limits(is_paid=False)
        paid_rejection = quota.precheck_limits(is_paid=True)

        def check_limits(model: str) -> None:
            rates = snapshot.prices.get_max_rates(snapshot.router.resolve_model(model)[0])
            if rejection := paid_rejection if rates and any(rates) else free_rejection:
                raise GatewayError.from_info(rejection)

        return check_limits


def _are_all_targets_paid(snapshot: ConfigSnapshot, targets: list[Target]) -> bool:
    """Raises `GatewayError` if any target, including a fallback, has no price."""
    target_rates = list(map(snapshot.prices.require_max_rates, targets))
    return all(map(any, target_rates))
