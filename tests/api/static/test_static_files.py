import pytest


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "text/html"),
        ("/streamweir.js", "text/javascript"),
        ("/streamweir.d.ts", "text/plain"),
        ("/playground/main.js", "text/javascript"),
        ("/playground/layout.css", "text/css"),
        ("/playground/icon.svg", "image/svg+xml"),
        ("/console", "text/html"),
        ("/console/main.js", "text/javascript"),
    ],
)
def test_static_file_has_media_type_csp_and_etag(gateway, path, media_type):
    response = gateway.http.get(path)
    assert response.headers["content-type"].partition(";")[0] == media_type
    assert response.headers["cache-control"] == "no-cache"
    policy, etag = response.headers["content-security-policy"], response.headers["etag"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in policy

    for if_none_match, status in ((etag, 304), (f'"old", W/{etag}', 304), ('"old"', 200)):
        assert (
            gateway.http.get(path, headers={"if-none-match": if_none_match}).status_code == status
        )
    assert gateway.http.head(path).headers["etag"] == etag


@pytest.mark.parametrize("name", ["nothing.js", "..%2Fpackage.json", "%2E%2E", "%00"])
@pytest.mark.parametrize("directory_name", ["playground", "console"])
def test_unknown_asset_returns_404(gateway, directory_name, name):
    response = gateway.http.get(f"/{directory_name}/{name}")
    assert (response.status_code, response.json()["error"]["code"]) == (404, "not_found")
