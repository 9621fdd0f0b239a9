"""S3: the client for a URL, its errors, and matching patterns."""

import os
import re
import sys
import time
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from glob import has_magic
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainscale.errors import UserError

if TYPE_CHECKING:
    from obstore.store import S3Store

    from brainscale.runtime.storage.s3_filesystem import Listing


# An S3 client for each set of options in a URL.

SCHEMES = ("s3://", "s3a://")
_OPTION = r"(?:anonymous|requester-pays|aws|http|profile=[\w.-]+|endpoint=[\w.-]+(?::\d{1,5})?)"
# What may stand before the bucket, as in s3://anonymous+aws@bucket/key. None of it is secret.
OPTIONS = rf"{_OPTION}(?:\+{_OPTION})*@"

# botocore's waits double from up to a second, so these attempts ride out about a minute's outage.
_ATTEMPTS = 8
_CONNECTIONS = 32
# After a failure of obstore, s3fs reads the blocks for this long.
_PAUSE_SECONDS = 60
_ACCOUNT = (
    *("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)


@dataclass(frozen=True)
class Options:
    anonymous: bool = False
    profile: str | None = None
    endpoint: str | None = None
    aws: bool = False  # Amazon's own endpoint, whatever the environment says
    requester_pays: bool = False


@lru_cache(2**12)
def split(url: str) -> tuple[Options, str]:
    """A URL's options, and its bucket and key."""
    scheme, rest = url.split("://", 1)
    if "@" not in rest.partition("/")[0]:
        return Options(), rest.rstrip("/")
    text, path = rest.split("@", 1)
    if not re.fullmatch(OPTIONS, f"{text}@"):
        raise UserError(
            f"{scheme}://{path}: only anonymous, profile=NAME, endpoint=HOST:PORT, http, aws and "
            "requester-pays may stand before the @, joined by +. Keep keys in an AWS profile."
        )
    given = dict(option.partition("=")[::2] for option in text.split("+"))
    for pair in (("anonymous", "profile"), ("anonymous", "requester-pays"), ("endpoint", "aws")):
        if given.keys() >= set(pair):
            raise UserError(f"{url}: {pair[0]} and {pair[1]} exclude each other. Keep one.")
    if "http" in given and "endpoint" not in given:
        raise UserError(f"{url}: http says how to reach an endpoint. Add endpoint=HOST:PORT.")
    # A URL may come from someone else's file, and must not draw signed requests to a host of its choice.
    if "endpoint" in given and "anonymous" not in given:
        raise UserError(
            f"{url}: endpoint needs anonymous. For an account, put endpoint_url in an AWS profile, "
            "and write profile=NAME."
        )
    protocol = "http" if "http" in given else "https"
    options = Options(
        anonymous="anonymous" in given,
        profile=given.get("profile"),
        endpoint=f"{protocol}://{given['endpoint']}" if "endpoint" in given else None,
        aws="aws" in given,
        requester_pays="requester-pays" in given,
    )
    return options, path.rstrip("/")


def _profile(name: str) -> dict[str, Any]:
    from botocore.session import Session

    config = Session().full_config
    if name not in config["profiles"]:
        raise UserError(f"There is no AWS profile {name} on this machine. Add it to ~/.aws/config.")
    profile = config["profiles"][name]
    return profile | config.get("services", {}).get(profile.get("services"), {}).get("s3", {})


@cache
def _obstore_process() -> int:
    """obstore hangs in a fork of the process that first used it."""
    return os.getpid()


class Client:
    """s3fs makes all requests but those for blocks of samples, which obstore reads in half the CPU time."""

    def __init__(self, options: Options) -> None:
        from brainscale.runtime.storage.s3_filesystem import S3FileSystem

        profile = _profile(options.profile) if options.profile else {}
        settings = {
            "retries": {
                # The standard mode shares a budget of 35 retries, which parallel reads use up at once.
                "mode": "legacy",
                "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", _ATTEMPTS)),
            },
            "max_pool_connections": _CONNECTIONS,
            "signature_version": "s3v4",
            # By default botocore appends a checksum to uploads over TLS, which many servers refuse.
            "request_checksum_calculation": os.environ.get(
                "AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"
            ),
        }
        if options.aws:
            settings["ignore_configured_endpoint_urls"] = True
        # botocore would let the environment, which describes the default account, overrule a profile.
        certificates = profile.get("ca_bundle") or os.environ.get("AWS_CA_BUNDLE")
        self.fs = S3FileSystem(
            anon=options.anonymous,
            endpoint_url=options.endpoint or (None if options.aws else profile.get("endpoint_url")),
            client_kwargs={"region_name": profile.get("region"), "verify": certificates},
            config_kwargs=settings,
            requester_pays=options.requester_pays,
            # That alone leaves out the header when it reads a file in one piece.
            s3_additional_kwargs={"RequestPayer": "requester"} if options.requester_pays else {},
            # s3fs retries a cut connection only where it reads a file in one piece.
            max_concurrency=1,
            skip_instance_cache=True,
            use_listings_cache=False,
            **({"profile": options.profile} if options.profile else {}),
        )
        self._options, self._certificates, self._paused_until = options, certificates, 0.0
        self._bucket = lru_cache(16)(self._open_bucket)

    def _open_bucket(self, name: str, keys: tuple[str, ...] | None) -> "S3Store":
        """Takes the endpoint, the region and the keys from botocore, so that both reach the same account."""
        from obstore.store import S3Store

        found = self.fs.s3.meta
        config: Any = {
            "endpoint": found.endpoint_url,
            "aws_endpoint_url_s3": found.endpoint_url,  # or the environment's would overrule it
            "region": (found.region_name or "us-east-1").replace("aws-global", "us-east-1"),
            "virtual_hosted_style_request": False,
            "request_payer": self._options.requester_pays,
            "skip_signature": keys is None,
        }
        connection: Any = {
            "allow_http": True,
            "connect_timeout": f"{self.fs.connect_timeout}s",
            "read_timeout": f"{self.fs.read_timeout}s",
            **({"root_certificate": Path(self._certificates).read_bytes()} if self._certificates else {}),
        }
        credential: Any = dict(zip(("access_key_id", "secret_access_key", "token"), keys or "", strict=False))
        return S3Store(
            name,
            config=config,
            client_options=connection,
            retry_config={"max_retries": 0},
            credential_provider=(lambda: credential | {"expires_at": None}) if keys else None,
        )

    def read_block(self, path: str, start: int, end: int) -> memoryview | None:
        """Tries once. None leaves the request to s3fs, which retries, renews keys and explains failures."""
        if _obstore_process() != os.getpid() or time.monotonic() < self._paused_until:
            return None
        bucket, _, key = path.partition("/")
        try:
            keys = None if self._options.anonymous else self.fs.current_keys()
            return memoryview(self._bucket(bucket, keys).get_range(key, start=start, end=end))
        except Exception:  # obstore raises Python's own exceptions as well as its own
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return None

    def listing(self, folder: str, start: str = "") -> "Listing":
        found = self.fs.listing(folder, start)
        found.pop("", None)  # the object by which some tools mark a folder
        return found


@cache
def _client(options: Options, *_: object) -> Client:
    return Client(options)


def client(url: str) -> tuple[Client, str]:
    """With the bucket and key. One per account, and per process, because a client hangs after a fork."""
    options, path = split(url)
    return _client(options, os.getpid(), *map(os.environ.get, _ACCOUNT)), path


# Glob patterns, matched folder by folder. fsspec would list all that lies under the first wildcard.

_THREADS = 32


def _fixed_start(part: str) -> str:
    return re.split(r"[*?\[]", part)[0]


def matching(names: list[str], part: str) -> list[str]:
    """Picks the matches among sorted names. As in a shell, a wildcard does not match a leading dot."""
    start = _fixed_start(part)
    alike = names[bisect_left(names, start) : bisect_left(names, start + chr(sys.maxunicode))]
    return [name for name in alike if (start or not name.startswith(".")) and fnmatchcase(name, part)]


def walk(
    root: str, pattern: str, names: Callable[[str, str], list[str]], deep: Callable[[str, str], list[str]]
) -> list[str]:
    """The matching paths, which start with `root`.

    `names` gives a folder's sorted names, of which it may leave out those that lack a start. `deep` gives the
    matches of a pattern that starts with `**` in a folder.
    """
    found, parts = [root], pattern.split("/")
    with ThreadPoolExecutor(_THREADS) as pool:
        for depth, part in enumerate(parts):
            if part == "**":
                matches = pool.map(deep, found, repeat("/".join(parts[depth:])))
                return [path for paths in matches for path in paths]
            if has_magic(part) or depth == len(parts) - 1:
                listings = zip(found, pool.map(names, found, repeat(_fixed_start(part))), strict=True)
                found = [f"{folder}/{name}" for folder, inside in listings for name in matching(inside, part)]
            else:
                found = [f"{folder}/{part}" for folder in found]
    return found
