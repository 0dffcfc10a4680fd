"""The sources of S3's credentials, region and endpoint. SeaweedFS verifies each signature."""

import hashlib
import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

import typicality
from processes import find_free_port, run_command, run_python
from s3_proxy import Response
from typicality_service.store.store import open_object_store


@pytest.fixture
def keys(proxy, monkeypatch):
    """The valid access key id and secret, which are removed from the environment."""
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    values = [os.environ[name] for name in names]
    for name in names:
        monkeypatch.delenv(name)
    return values


def write_config(text):
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(text)


def write_credentials(profile, key_id, secret):
    text = f"[{profile}]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n"
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(text)


def get_signed_region(request):
    return re.search(r"/\d{8}/([\w-]+)/s3/", request.headers["Authorization"])[1]


@pytest.mark.parametrize(
    "endpoint_setting",
    ["endpoint_url = {}", "services = local\n[services local]\ns3 =\n  endpoint_url = {}"],
    ids=["profile", "services"],
)
def test_profile_supplies_keys_region_and_endpoint(proxy, store_url, keys, monkeypatch, endpoint_setting):
    write_credentials("team", *keys)
    write_config(f"[profile team]\nregion = eu-north-1\n{endpoint_setting.format(proxy.url)}\n")
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # If the profile's endpoint were ignored, the requests to AWS would end at this closed loopback port.
    monkeypatch.setenv("AWS_PROXY_URL", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("AWS_PROXY_EXCLUDES", "127.0.0.1")
    assert open_object_store(store_url).write_json("key", "value")
    assert get_signed_region(proxy.requests[-1]) == "eu-north-1"


def test_variables_override_the_profile(proxy, store_url, monkeypatch):
    write_credentials("default", "wrong", "wrong")
    write_config(f"[default]\nregion = eu-north-1\nendpoint_url = http://127.0.0.1:{find_free_port()}\n")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert open_object_store(store_url).write_json("key", "value")
    assert get_signed_region(proxy.requests[-1]) == "us-west-2"


def test_empty_optional_variables_count_as_unset(proxy, store_url, monkeypatch):
    for name in ("REGION", "DEFAULT_REGION", "SESSION_TOKEN", "ALLOW_HTTP", "VIRTUAL_HOSTED_STYLE_REQUEST"):
        monkeypatch.setenv(f"AWS_{name}", "")
    assert open_object_store(store_url).read_bytes("absent") is None
    assert get_signed_region(proxy.requests[-1]) == "us-east-1"


def test_credential_process_supplies_keys(store_url, keys, tmp_path):
    output = json.dumps({"Version": 1, "AccessKeyId": keys[0], "SecretAccessKey": keys[1]})
    (tmp_path / "print_keys.py").write_text(f"print({output!r})")
    write_config(f"[default]\ncredential_process = '{sys.executable}' '{tmp_path / 'print_keys.py'}'\n")
    assert open_object_store(store_url).write_json("key", "value")


def test_replaced_credentials_file_is_read_again(store_url, keys):
    write_credentials("default", "revoked", "revoked")
    object_store = open_object_store(store_url, create=False)
    with pytest.raises(typicality.ServiceError, match="InvalidAccessKeyId"):
        object_store.read_json("key")
    write_credentials("default", *keys)
    assert object_store.write_json("key", "value")


def test_sso_token_is_exchanged_for_keys(proxy, store_url, keys, tmp_path):
    """The proxy plays the SSO portal. A subprocess, because botocore reads HOME on import."""
    write_config(
        "[default]\nsso_session = team\nsso_account_id = 111122223333\nsso_role_name = Builder\n"
        f"[sso-session team]\nsso_start_url = {proxy.url}\nsso_region = us-east-1\n"
    )
    role_keys = {"accessKeyId": keys[0], "secretAccessKey": keys[1], "sessionToken": ""}
    body = json.dumps({"roleCredentials": role_keys | {"expiration": 1000 * int(time.time() + 3600)}})
    proxy.choose_fault = lambda request: (
        Response(200, body.encode()) if "federation" in request.path else None
    )
    token_path = tmp_path / f".aws/sso/cache/{hashlib.sha1(b'team').hexdigest()}.json"
    token_path.parent.mkdir(parents=True)
    token_path.write_text(json.dumps({"accessToken": "dummy-token", "expiresAt": "2999-01-01T00:00:00Z"}))
    code = "import typicality_service.store.store as s; print(s.open_object_store().write_json('key', 1))"
    assert run_python(code, HOME=str(tmp_path), TYPICALITY_STORE=store_url) == "True"
    assert proxy.requests[0].headers["x-amz-sso_bearer_token"] == "dummy-token"


def test_public_bucket_needs_no_credentials(proxy, store_url, keys, monkeypatch):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    proxy.inject_faults([Response(404)])
    assert open_object_store(store_url, create=False).read_json("key") is None
    assert "Authorization" not in proxy.requests[0].headers


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("AWS_ACCESS_KEY_ID", "", "no AWS credentials were found"),
        ("AWS_PROFILE", "missing", r"profile \(missing\) could not be found"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "AWS_ENDPOINT_URL must be a URL that starts with http"),
        ("AWS_ALLOW_HTTP", "false", "AWS_ALLOW_HTTP"),
        ("AWS_ACCESS_KEY_ID", "wrong", "403 InvalidAccessKeyId"),
    ],
)
def test_invalid_setting_is_named(store_url, monkeypatch, name, value, expected):
    monkeypatch.setenv(name, value)
    with pytest.raises(typicality.ServiceError, match=expected):
        open_object_store(store_url, retry_timeout=float("inf"))


def test_service_with_a_wrong_secret_exits_with_the_cause(store_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    result = run_command("serve", "--store", store_url, "--port", find_free_port(), timeout=120)
    assert result.returncode != 0
    assert "403 SignatureDoesNotMatch" in result.stderr
    assert "Traceback" not in result.stderr
    assert "mistyped" not in result.stderr
