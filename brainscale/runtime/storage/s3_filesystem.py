"""s3fs for long runs on large buckets: it renews credentials, and lists by the start of a name."""

import asyncio
from typing import Any

import s3fs
from fsspec.asyn import sync

_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"}
_CONFLICT_WAITS = (0.1, 0.2, 0.5, 1, 2, 4)
_UPLOADS = 10

# By name, a file's `size` and `ETag`, and nothing for a folder.
Listing = dict[str, dict[str, Any]]


def _code(error: OSError) -> str:
    """s3fs turns botocore's errors into OSError, and keeps the original as the cause."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", "")


class S3FileSystem(s3fs.S3FileSystem):
    async def _call_s3(self, method: str, *defaults: Any, **arguments: Any) -> Any:
        waits, renewed = list(_CONFLICT_WAITS), False
        while True:
            client = await self.set_session()
            try:
                return await super()._call_s3(method, *defaults, **arguments)
            except OSError as error:
                code = await self._explained(error, method, arguments)
                # Two conditional writes of one key met, and neither has won yet.
                if code == "ConditionalRequestConflict" and waits:
                    await asyncio.sleep(waits.pop(0))
                elif code in _EXPIRED and not renewed:
                    # botocore renews the credentials of roles, but reads a credentials file only once.
                    await self.set_session(refresh=self._s3 is client)
                    renewed = True
                elif code in _EXPIRED:
                    raise PermissionError(
                        f"The temporary credentials have expired or are not valid ({code}), so renew them"
                    ) from error
                else:
                    raise

    async def _explained(self, error: OSError, method: str, arguments: dict[str, Any]) -> str:
        """The error's code. The answer to a HEAD has no body to give one, so a GET asks again."""
        if method == "head_object" and _code(error) in ("400", "403"):
            try:
                response = await super()._call_s3("get_object", Range="bytes=0-0", **arguments)
                response["Body"].close()
            except OSError as explained:
                return _code(explained)
        return _code(error)

    async def _cat_file(self, *arguments: Any, **options: Any) -> bytes:
        try:
            return await super()._cat_file(*arguments, **options)
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
            return b""  # as a local file gives past its end

    async def _pipe_file(self, *arguments: Any, **options: Any) -> Any:
        return await super()._pipe_file(*arguments, max_concurrency=_UPLOADS, **options)

    async def _put_file(self, *arguments: Any, **options: Any) -> Any:
        return await super()._put_file(*arguments, max_concurrency=_UPLOADS, **options)

    def remove_version(self, path: str, version: str) -> None:
        bucket, key, _ = self.split_path(path)
        sync(self.loop, self._call_s3, "delete_object", Bucket=bucket, Key=key, VersionId=version)

    def current_keys(self) -> tuple[str, ...]:
        """The access key, the secret and the session's token, renewed if they were about to expire."""

        async def frozen() -> Any:
            await self.set_session()
            return await (await self.session.get_credentials()).get_frozen_credentials()

        return tuple(sync(self.loop, frozen)[:3])

    def listing(self, folder: str, start: str) -> Listing:
        """What lies in a folder and has a name that starts so."""
        bucket, _, key = f"{folder}/".partition("/")
        request = {"Bucket": bucket, "Prefix": key + start, "Delimiter": "/", **self.req_kw}
        found: Listing = {}
        while True:
            page = sync(self.loop, self._call_s3, "list_objects_v2", **request)
            for each in page.get("Contents", []):
                found[each["Key"][len(key) :]] = {"size": each["Size"], "ETag": each.get("ETag")}
            found |= {each["Prefix"][len(key) : -1]: {} for each in page.get("CommonPrefixes", [])}
            if not page.get("IsTruncated"):
                return found
            request["ContinuationToken"] = page["NextContinuationToken"]
