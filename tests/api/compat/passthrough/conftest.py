import pytest

from tests.support.passthrough import ROUTES


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]
