"""Routes that use FastAPI's parameters report errors like the routes that parse their own."""

import pytest


@pytest.mark.parametrize(
    ("method", "url", "expected_message"),
    [
        ("GET", "/v1/sessions?limit=0", "`limit` should be greater than or equal to 1."),
        ("GET", "/v1/sessions?limit=", "`limit` should be a valid integer"),
        ("GET", "/v1/sessions?limt=3", "Did you mean `limit`?"),
        ("GET", "/v1/sessions?limit=1&limit=2", "'limit'"),
        ("GET", "/v1/sessions?cursor=%ff", "UTF-8"),
        ("GET", "/v1/usage?since=yesterday", "`since` should be a valid date"),
        ("GET", "/v1/usage?untl=2026-01-01", "Did you mean `until`?"),
        ("GET", "/v1/usage?since=2026-01-01&since=2026-01-02", "'since'"),
        ("GET", "/v1/streams/unknown?token=a&token=b", "'token'"),
        ("DELETE", "/v1/streams/unknown?token=%ff", "UTF-8"),
    ],
)
def test_invalid_query_is_a_400_that_names_the_cause(gateway, method, url, expected_message):
    response = gateway.http.request(method, url)

    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "invalid_request")
    assert expected_message in error["message"]


def test_empty_model_name_is_not_found(gateway):
    assert gateway.http.get("/v1/models/").status_code == 404
