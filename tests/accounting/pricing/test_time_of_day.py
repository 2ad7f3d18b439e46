import time
from datetime import UTC, datetime

from streamweir.providers.models.pricing import PriceCalculator
from streamweir.settings import Settings
from tests.support.request_factory import build_target


def test_a_cached_price_changes_when_off_peak_hours_begin(monkeypatch):
    prices, target = PriceCalculator(Settings()), build_target("deepseek/deepseek-reasoner")

    def get_output_rate(hour, minute):
        timestamp = datetime(2025, 6, 2, hour, minute, tzinfo=UTC).timestamp()
        monkeypatch.setattr(time, "time", lambda: timestamp)
        return prices.get_rates(target).output

    assert get_output_rate(16, 28) == get_output_rate(16, 29) > get_output_rate(16, 31)
