"""Compiles a session's rules and edit guard. This imports RE2, so call it off the event loop."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from streamweir.common.errors import GatewayError
from streamweir.common.regex import PatternError
from streamweir.sessions.guardrails.edit_guard import EditGuard
from streamweir.sessions.guardrails.rules import RuleSet
from streamweir.stream.sessions import Rule, SessionOptions


class Guardrails(NamedTuple):
    rule_set: RuleSet
    guard: EditGuard | None


def build_guardrails(options: SessionOptions, operator_rules: Sequence[Rule]) -> Guardrails:
    try:
        rule_set = RuleSet([*operator_rules, *(options.rules or ())])
    except PatternError as error:
        raise GatewayError("invalid_request", str(error)) from None
    try:
        return Guardrails(rule_set, EditGuard(options.guard) if options.guard else None)
    except PatternError as error:
        message = f"A glob in `guard` cannot be used: {error}."
        raise GatewayError("invalid_request", message) from None


def find_duplicate_rule_name(rules: Sequence[Rule]) -> str | None:
    counts = Counter(rule.name for rule in rules)
    return next((name for name, count in counts.items() if count > 1), None)
