import pytest

from streamweir.stream import Usage

PRICED = Usage(input=1, output=2, cache_read=3, cache_write=4, total_tokens=10, cost=0.1)
ESTIMATED = Usage(output=5, reasoning=2, total_tokens=5, cost=0.2, estimated=True)


def test_usage_is_summed_per_field():
    changes = {"output": 7, "reasoning": 2, "total_tokens": 15, "cost": 0.3, "estimated": True}

    assert sum([PRICED, ESTIMATED], Usage()) == PRICED.model_copy(update=changes)


@pytest.mark.parametrize("usage", [PRICED, ESTIMATED, Usage(), Usage(cost=0.0)])
def test_empty_usage_is_additive_identity(usage):
    assert Usage() + usage == usage + Usage() == usage


def test_sum_with_unpriced_tokens_has_no_cost():
    unpriced = Usage(input=1, total_tokens=1)

    assert (PRICED + unpriced + PRICED).cost is (unpriced + PRICED).cost is None
