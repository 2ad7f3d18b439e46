"""Selects the proxy for an origin, from `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`."""

import re
import urllib.request
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Final, NamedTuple
from urllib.parse import urlsplit

DEFAULT_PORTS: Final = {"http": 80, "https": 443}

_LOCAL_HOSTS: Final = frozenset({"localhost", "127.0.0.1", "::1"})
# An IPv6 address needs brackets to take a port, so a bare one has no `port` group.
_NO_PROXY_ENTRY: Final = re.compile(
    r"(?P<host>\[[^\]]*\]|[^:/]+|[^/]+)(?P<prefix>/[\d.]+)?(?::(?P<port>\d{1,5}))?", re.ASCII
)


class HttpOrigin(NamedTuple):
    is_secure: bool
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_origin(url: str) -> HttpOrigin:
    parts = urlsplit(url)
    host = (parts.hostname or "").encode("idna").decode()
    default_port = DEFAULT_PORTS[parts.scheme]
    return HttpOrigin(parts.scheme == "https", host, parts.port or default_port)


def find_proxy_url(origin: HttpOrigin) -> str | None:
    """Returns None if the environment names no proxy for `origin`, or exempts it."""
    proxies = urllib.request.getproxies()
    url = proxies.get("https" if origin.is_secure else "http") or proxies.get("all")
    if not url:
        return None
    url = url if "://" in url else f"http://{url}"
    proxy_host, no_proxy = urlsplit(url).hostname or "", proxies.get("no", "")
    if _should_bypass_proxy(origin.host, origin.port, proxy_host, no_proxy):
        return None
    # On macOS and Windows, this also reads the exceptions in the system's proxy settings.
    return None if urllib.request.proxy_bypass(str(origin)) else url


def _should_bypass_proxy(host: str, port: int, proxy_host: str, no_proxy: str) -> bool:
    """`no_proxy` is the value of `NO_PROXY`. Host names are not resolved."""
    host = host.lower().removesuffix(".")
    # A proxy on another machine would connect to its own loopback interface.
    if host in _LOCAL_HOSTS or (_is_loopback(host) and not _is_loopback(proxy_host)):
        return True
    entries = no_proxy.lower().replace(",", " ").split()
    return any(_matches_entry(host, port, entry) for entry in entries)


def _matches_entry(host: str, port: int, entry: str) -> bool:
    parts = _NO_PROXY_ENTRY.fullmatch(entry)
    if parts is None or int(parts["port"] or port) != port:
        return False
    if parts["host"] == "*":
        return True
    address = _parse_address(host)
    if address is None:
        domain = parts["host"].removeprefix("*").strip(".")
        return not parts["prefix"] and f".{host}".endswith(f".{domain}")
    try:
        network = ip_network(parts["host"].strip("[]") + (parts["prefix"] or ""), strict=False)
    except ValueError:
        return False
    return address in network


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(host: str) -> bool:
    address = _parse_address(host)
    return address.is_loopback if address else f".{host}".endswith(".localhost")
