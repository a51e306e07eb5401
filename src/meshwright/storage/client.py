"""Requests to an object store, through obstore: their credentials, their retries and their errors.

A store's answer can quote the request's signature and token, so none of its text is passed on but the error's code.
"""

import errno
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from typing import Any, TypeVar

from meshwright.errors import InputError, StorageFault
from meshwright.retries import excused_wait, report_storage_trouble

T = TypeVar("T")

PATIENCE_S = 300.0
"""How long a request is repeated."""
FIRST_PATIENCE_S = 45.0
"""The same for a store that has never answered this process, whose address may be wrong."""
_QUIET_RETRIES_S, _PAUSE_S = 2.0, 0.5
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST, 507: errno.ENOSPC}
_HINTS = {
    errno.EACCES: "check the credentials in the environment, and what they allow",
    errno.ENXIO: "the bucket does not exist",
}
# A 409 is a conditional put that has met another in flight.
_PASSING = (408, 409, 429, 500, 502, 503, 504)

_answered: set[str] = set()
_troubled: set[str] = set()
_opening = threading.Lock()


def request(root: str, url: str, action: Callable[[Any], T]) -> T:
    """What `action` makes of the bucket at `root`. It is repeated after passing errors, and ends in StorageFault."""
    store, began = open_bucket(root), time.monotonic()
    with excused_wait():
        while True:
            try:
                with plain_errors(url):
                    result = action(store)
            except StorageFault as fault:
                if (waited_s := time.monotonic() - began) > (PATIENCE_S if root in _answered else FIRST_PATIENCE_S):
                    raise StorageFault(f"{fault} It has been tried for {waited_s:.0f} s.") from None
                if root not in _troubled:
                    _troubled.add(root)
                    report_storage_trouble(f"{fault} Trying again.")
                time.sleep(_PAUSE_S)
            else:
                _answered.add(root)
                _troubled.discard(root)
                return result


@contextmanager
def plain_errors(url: str) -> Iterator[None]:
    """obstore's errors as StorageFault where they may pass, and else as the OSError that a file would give."""
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, OSError) as error:
        raise _translated(error, url) from None


def _translated(error: Exception, url: str) -> Exception:
    text = str(error)
    if not (status := re.search(r"status(?: code)?: (\d{3})", text)):
        if "Debug source" not in text and isinstance(error, OSError) and error.errno:
            return error
        if "Received redirect without" in text:
            return OSError(errno.EINVAL, "The bucket is in another region; set AWS_REGION", url)
        if isinstance(error, FileNotFoundError):
            return OSError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        causes = r"Connection refused|Connection reset|timed out|dns error|InvalidCertificate|TokenRequest"
        cause = re.search(causes, text, re.IGNORECASE)
        return StorageFault(f"The store of {url} does not answer{f' ({cause[0]})' if cause else ''}.")
    number, code = int(status[1]), re.search(r"<Code>(\w{1,64})</Code>", text)
    answer = f"{number} {code[1]}" if code else str(number)
    if type(error).__name__ in ("AlreadyExistsError", "PreconditionError") and "ConditionalRequestConflict" not in text:
        return OSError(errno.EEXIST, f"The store answered {answer}", url)
    if number in _PASSING or "RequestTimeout" in answer:
        return StorageFault(f"The store of {url} answered {answer}.")
    kind = errno.ENXIO if re.search("NoSuchBucket|ContainerNotFound", answer) else _ERRNOS.get(number, errno.EINVAL)
    reason = f"The store answered {answer}" + (f"; {_HINTS[kind]}" if kind in _HINTS else "")
    return OSError(kind, os.strerror(kind) if kind == errno.ENOENT else reason, url)


def endpoint_of(scheme: str) -> str | None:
    """None for the provider's own."""
    name = next((name for name in _ENDPOINTS.get(scheme, ()) if os.environ.get(name)), None)
    if name and not re.fullmatch(r"https?://[^\s@/]+(/\S*)?", os.environ[name]):
        raise InputError(f"{name} must be an address such as https://host:9000, with no credentials in it.")
    return name and os.environ[name]


def open_bucket(root: str, is_patient: bool = False) -> Any:
    """An upload cannot be repeated from outside, so it takes a patient client, which repeats each part itself."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    # A thread that imports part of obstore while another imports the rest can get it half made.
    with _opening:
        return _open_bucket(root, is_patient, tuple(settings))


@functools.lru_cache(maxsize=32)
def _open_bucket(root: str, is_patient: bool, _settings: object) -> Any:
    if not find_spec("obstore"):
        raise InputError(f"{root} needs the obstore package. Install it with `pip install 'meshwright[s3]'`.")
    from obstore.exceptions import BaseError
    from obstore.store import from_url

    scheme = root.partition(":")[0]
    endpoint = endpoint_of(scheme)
    choices: dict[str, Any] = {"endpoint": endpoint} if endpoint else {}
    # Whoever writes http:// means it. A part may take long, as long as its bytes keep moving.
    client = {"timeout": "1h", "read_timeout": "60s"} | ({"allow_http": "true"} if _is_http(endpoint) else {})
    choices["client_options"] = client
    choices["retry_config"] = {
        "max_retries": 10_000 if is_patient else 8,
        "retry_timeout": timedelta(seconds=PATIENCE_S if is_patient else _QUIET_RETRIES_S),
        "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=2), "base": 2},
    }
    if scheme == "s3" and not {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & {*os.environ} and find_spec("botocore"):
        choices |= _from_aws_profile(root)
    try:
        return from_url(root, **choices)
    except (BaseError, ValueError):
        raise InputError(
            f"The environment does not say how to reach {root}. docs/object-storage.md lists the variables."
        ) from None


def _is_http(endpoint: str | None) -> bool:
    return bool(endpoint and endpoint.startswith("http://"))


def _from_aws_profile(root: str) -> dict[str, Any]:
    """obstore reads neither ~/.aws nor AWS_PROFILE."""
    import botocore.session
    from botocore.exceptions import BotoCoreError

    session = botocore.session.get_session()
    try:
        credentials, region = session.get_credentials(), session.get_config_variable("region")
    except BotoCoreError as error:
        raise InputError(f"The AWS profile for {root} cannot be used ({type(error).__name__}).") from None
    if credentials is None:
        raise InputError(
            f"There are no credentials for {root}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
            "or for a public bucket AWS_SKIP_SIGNATURE=true."
        )

    def provide() -> dict[str, Any]:
        key, secret, token = credentials.get_frozen_credentials()[:3]
        # botocore renews what has under 15 minutes left.
        ends = datetime.now(UTC) + timedelta(minutes=9)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": ends}

    return {"credential_provider": provide} | ({"region": region} if region and "AWS_REGION" not in os.environ else {})


def abort_s3_uploads(root: str, prefix: str) -> None:
    """obstore cannot list unfinished uploads. Failing costs only space, so it is reported and not raised."""
    if not find_spec("botocore"):
        return report_storage_trouble(f"Without botocore, unfinished uploads stay in {root}. Install meshwright[s3].")
    from botocore.exceptions import BotoCoreError, ClientError

    bucket = root.partition("://")[2]
    try:
        client = _boto_client(endpoint_of("s3"), os.environ.get("AWS_ACCESS_KEY_ID"))
        pages = client.get_paginator("list_multipart_uploads")
        found = list(pages.paginate(Bucket=bucket, Prefix=prefix))
        if found[0]["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO":
            # It takes a prefix for a whole key.
            found = list(pages.paginate(Bucket=bucket))
        for upload in (upload for page in found for upload in page.get("Uploads", ())):
            if upload["Key"].startswith(prefix):
                client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
    except (BotoCoreError, ClientError) as error:
        code = error.response["Error"].get("Code") if isinstance(error, ClientError) else type(error).__name__
        report_storage_trouble(f"Unfinished uploads under {root}/{prefix} could not be removed ({code}).")


@functools.lru_cache(maxsize=4)
def _boto_client(endpoint: str | None, _key: str | None) -> Any:
    import botocore.session
    from botocore.config import Config

    config = Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard", "max_attempts": 3})
    region = os.environ.get("AWS_REGION")
    return botocore.session.get_session().create_client("s3", region, endpoint_url=endpoint, config=config)
