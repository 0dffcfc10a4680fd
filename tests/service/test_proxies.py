"""The client behind a forward proxy, and the API behind a reverse proxy with a path prefix."""

import os
import re
from urllib.parse import urljoin

import httpx
import numpy as np
import pytest

import typicality
from client_proxies import PREFIX, PrefixHandler, SocksHandler, run_proxy

DATA = np.random.default_rng(8).normal(size=(50, 400))


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def prefixed_url(service):
    with run_proxy(PrefixHandler, service.url) as proxy:
        yield f"{proxy.url}{PREFIX}/"


@pytest.mark.parametrize(
    ("scheme", "no_proxy", "is_proxied"),
    [
        ("socks5", "", True),
        ("socks5h", "fd00::/8", True),
        ("socks5", "fd00::/8, [::1], ::1, fe80::/10, 10.0.0.0/8, *.internal", True),
        ("socks5", "fd00::/8,127.0.0.1", False),
        ("socks5", "fd00::/8,127.0.0.0/8", False),
    ],
)
def test_client_follows_the_proxy_variables(service, monkeypatch, scheme, no_proxy, is_proxied):
    with run_proxy(SocksHandler, service.url) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", scheme))
        monkeypatch.setenv("NO_PROXY", no_proxy)
        with service.client() as client:
            assert len(client.build(DATA[:, :3])) == len(DATA)
    assert set(proxy.requested_hosts) == ({"127.0.0.1"} if is_proxied else set())


def test_ipv6_range_in_no_proxy_needs_no_proxy(service, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "fd00::/8")
    with service.client() as client, pytest.raises(typicality.NotFoundError):
        client.inspect("absent")


@pytest.mark.parametrize("proxy_url", ["socks4://user:secret@127.0.0.1:1", "http://user:secret@127.0.0.1:x"])
def test_invalid_proxy_variable_is_named_without_its_password(service, monkeypatch, proxy_url):
    monkeypatch.setenv("ALL_PROXY", proxy_url)
    with pytest.raises(typicality.InputError, match="ALL_PROXY") as raised:
        service.client()
    assert "secret" not in str(raised.value)


def test_client_works_under_a_prefix(prefixed_url, tmp_path, monkeypatch):
    monkeypatch.setattr("typicality.client.upload.PART_BYTES", 2**16)
    with typicality.Client(prefixed_url, cache=tmp_path) as client:
        assert (
            client.build(DATA, np.arange(50) % 2).digest == typicality.build(DATA, np.arange(50) % 2).digest
        )


def test_locations_resolve_under_a_prefix(prefixed_url):
    with httpx.Client(base_url=prefixed_url, timeout=120) as http:
        upload = http.post("v1/uploads?format=csv", content="a,b\n1,2\n3,5\n4,7\n").json()
        started = http.post("v1/builds", json={"data": upload["id"]})
        job_url = urljoin(str(started.url), started.headers["Location"])
        assert job_url == f"{prefixed_url}v1/jobs/{started.json()['id']}"
        assert http.get(job_url, params={"wait": 60}).json()["state"] == "done"
        for path, expected_path in (("v1/jobs/?limit=1", "v1/jobs?limit=1"), ("docs/", "docs")):
            assert (
                http.get(path, follow_redirects=True).raise_for_status().url == prefixed_url + expected_path
            )
        assert urljoin(f"{prefixed_url}page", http.get("page").headers["Location"]) == f"{prefixed_url}page/"


def test_docs_reach_the_schema_and_its_routes_under_a_prefix(prefixed_url):
    docs_url = f"{prefixed_url}docs"
    schema_url = urljoin(docs_url, re.search(r"url: '(.*)'", httpx.get(docs_url).text)[1])
    (server,) = httpx.get(schema_url, timeout=120).json()["servers"]
    assert urljoin(schema_url, server["url"]) == prefixed_url
