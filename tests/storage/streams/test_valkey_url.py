import pytest

from streamweir.common.errors import ConfigError
from streamweir.settings import Settings, load_config
from streamweir.storage.streams.valkey.connection import create_client


@pytest.mark.parametrize(
    ("url", "class_name", "expected"),
    [
        ("redis://localhost", "Connection", {"host": "localhost"}),
        (
            " Valkey://u:p%2F@[::1]:7000/2 ",
            "Connection",
            {"host": "::1", "password": "p/", "db": 2},
        ),
        ("valkeys://localhost?ssl_ca_certs=/ca.pem", "SSLConnection", {"ssl_ca_certs": "/ca.pem"}),
        ("rediss://localhost:6380/", "SSLConnection", {"port": 6380}),
        ("unix:///tmp/valkey.sock?db=1", "UnixDomainSocketConnection", {"db": 1}),
    ],
)
def test_each_url_form_configures_the_client(url, class_name, expected):
    pool = create_client(Settings(valkey_url=url)).connection_pool

    assert type(pool.make_connection()).__name__ == class_name
    assert expected.items() <= pool.connection_kwargs.items()


@pytest.mark.parametrize(
    "url",
    [
        "hunter2@localhost:6379",
        "http://:hunter2@localhost",
        "redis://:hunter2@",
        "redis://:hunter2@localhost:port",
        "redis://user:hunter2/x@localhost",
        "redis://:hunter2@localhost/zero",
        "redis://:hunter2@localhost?hunter2=1",
        "redis://:hunter2@localhost?ssl_ca_certs=/ca.pem",
        "redis://:[hunter2@localhost",
    ],
)
def test_invalid_url_error_omits_the_password(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"valkey_url.*give") as error:
        load_config(valkey_url=url)

    assert "hunter2" not in str(error.value)
