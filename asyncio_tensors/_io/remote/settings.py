"""obstore's arguments for a bucket, from the caller's options."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from . import download
from .urls import RemoteOptions

_UPLOAD_PATIENCE = 10
"""A server says nothing while a part is on its way to it, so a part gets this many timeouts."""

_PREFIX = re.compile(r"^(aws|google|azure_storage|azure)_")
_ENVIRONMENT = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_ENDPOINTS = ("endpoint", "endpoint_url", "endpoint_url_s3", "base_url")
_AZURE_CREDENTIALS = {
    "access_key": ("account_key", "access_key", "master_key"),
    "sas_token": ("sas_key", "sas_token"),
    "token": ("token", "bearer_token"),
}
_SERVER = re.compile(
    r"((aws|google|azure|azure_storage|hf)_)?(endpoint\w*|base_url|account_name)", re.IGNORECASE
)
_STRAY_CREDENTIAL = re.compile(r"AWS_(SESSION_)?TOKEN|AZURE_\w*(KEY|TOKEN|SECRET|TOKEN_FILE)")

_PUBLIC_OPTIONS = (
    *_ENDPOINTS, "account_name", "allow_http", "allow_invalid_certificates", "client_options",
    "cache_dir", "cache_max_bytes", "config", "connect_timeout", "default_region", "http1_only",
    "http2_only", "read_timeout", "region", "request_payer", "retries", "s3_express",
    "skip_signature", "timeout", "use_emulator", "use_fabric_endpoint",
    "virtual_hosted_style_request",
)  # fmt: skip


def _plain(key: object) -> str:
    """obstore takes each option in any case, with its store's prefix or without."""
    return _PREFIX.sub("", str(key).lower())


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that say where a store is and how to connect. Any other may be a credential."""
    return {
        key: public_options(value) if isinstance(value, Mapping) else value
        for key, value in options.items()
        if _plain(key) in _PUBLIC_OPTIONS
    }


def endpoints(options: RemoteOptions) -> list[str]:
    """What may say which server a URL means, in the options and the environment."""
    settings = {**os.environ, **options.rest, **(options.rest.get("config") or {})}
    return sorted(f"{key}={value}" for key, value in settings.items() if _SERVER.fullmatch(key))


def _credential(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    if scheme == "s3" and {"access_key_id", "secret_access_key"} <= given.keys():
        keys = {key: given[key] for key in ("access_key_id", "secret_access_key")}
        return keys | {"token": given.get("session_token") or given.get("token")}
    aliases = _AZURE_CREDENTIALS.items() if scheme == "az" else ()
    return next(({kind: given[key]} for kind, keys in aliases for key in keys if key in given), {})


def store_arguments(scheme: str, options: RemoteOptions, *, writing: bool) -> dict[str, Any]:
    """obstore mixes the environment's settings with these, so they are made to override it."""
    arguments = dict(options.rest)
    arguments |= arguments.pop("config", None) or {}
    given, prefix = {_plain(key): value for key, value in arguments.items()}, _ENVIRONMENT[scheme]
    endpoint = next((given[key] for key in _ENDPOINTS if key in given), None)
    if endpoint is not None and scheme == "gs":
        arguments = {k: v for k, v in arguments.items() if _plain(k) not in _ENDPOINTS}
        arguments["base_url"] = endpoint
    elif endpoint is not None and scheme == "s3" and "endpoint_url_s3" not in given:
        arguments["aws_endpoint_url_s3"] = endpoint
    elif endpoint is not None and scheme == "az" and "use_emulator" not in given:
        arguments["use_emulator"] = False
    if credential := _credential(scheme, given):
        if "skip_signature" not in given:
            arguments["skip_signature"] = False
        if any(
            name.startswith(prefix) and _STRAY_CREDENTIAL.fullmatch(name) for name in os.environ
        ):
            arguments.setdefault("credential_provider", lambda: {**credential, "expires_at": None})
    timeout = timedelta(seconds=options.timeout)
    client: dict[str, Any] = {"connect_timeout": timeout}
    if writing:
        client["timeout"] = timeout * _UPLOAD_PATIENCE
    else:  # `timeout` covers a whole body, which may rightly take long
        client |= {"read_timeout": timeout, "timeout": timedelta(days=1)}
    if any(
        str(v).startswith("http://") for k, v in given.items() if "endpoint" in k or k == "base_url"
    ):
        client["allow_http"] = True
    elif allowed := os.environ.get(f"{prefix}ALLOW_HTTP"):
        client["allow_http"] = allowed  # given any client options, obstore reads none itself
    retry = {
        "max_retries": options.retries,
        "retry_timeout": timedelta(days=1),
        "backoff": {
            "init_backoff": timedelta(seconds=download.FIRST_PAUSE_SECONDS),
            "max_backoff": timedelta(seconds=download.LONGEST_PAUSE_SECONDS),
            "base": 2,
        },
    }
    arguments["client_options"] = client | dict(arguments.get("client_options") or {})
    arguments["retry_config"] = retry | dict(arguments.get("retry_config") or {})
    return arguments
