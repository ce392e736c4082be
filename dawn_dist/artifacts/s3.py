"""Single attempts at files on S3, each one request with a deadline.

s3fs's own calls spend up to three requests on a read, take a missing bucket for an empty one, and hide the keys that
a batch failed to delete.
"""

import asyncio
import concurrent.futures
import math
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import fsspec

from dawn_dist.artifacts.backends import Listed

T = TypeVar("T")

SILENCE_SECONDS = 15.0
_HURRIED_SECONDS = 3.0
# The client's own timeout starts only once it has sent all, so an upload to a frozen server needs another.
_SLOWEST_BYTES_A_SECOND = 250_000
_CONNECTIONS = 32


def options() -> dict[str, Any]:
    """botocore and s3fs each retry, one around the other, and nothing can interrupt them. So Dawn does it."""
    own = {"read_timeout": SILENCE_SECONDS, "max_pool_connections": _CONNECTIONS}
    users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"config_kwargs": own | users | {"retries": {"total_max_attempts": 1}}}


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """When a connection breaks, the request fails, and aiohttp's writer would also print a traceback of its own."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


class S3:
    batch = 1000

    def __init__(self, fs: Any, hurried: Callable[[], bool]) -> None:
        """While `hurried` says so, a request gets only a few seconds."""
        self._fs, self._hurried = fs, hurried
        fs.retries = 1
        fs.loop.set_exception_handler(_report)

    def read(self, path: str, span: range | None) -> bytes:
        async def get() -> bytes:
            part = {} if span is None else {"Range": f"bytes={span.start}-{span.stop - 1}"}
            body = (await self._request("get_object", path, **part, **self._fs.req_kw))["Body"]
            try:
                return bytes(await body.read())
            finally:
                body.close()

        return self._wait(get())

    def size(self, path: str) -> int:
        return int(self._wait(self._request("head_object", path, **self._fs.req_kw))["ContentLength"])

    def names(self, path: str) -> list[str]:
        found = []
        for page in self._pages(path, Delimiter="/"):
            found += [folder["Prefix"].rstrip("/") for folder in page.get("CommonPrefixes", ())]
            found += [file["Key"] for file in page.get("Contents", ()) if not file["Key"].endswith("/")]
        return [key.rpartition("/")[2] for key in found]

    def walk(self, path: str) -> Iterator[Listed]:
        bucket = path.partition("/")[0]
        for page in self._pages(path):
            for file in page.get("Contents", ()):
                if not file["Key"].endswith("/"):
                    yield Listed(f"{bucket}/{file['Key']}", file["Size"], file["LastModified"].timestamp())

    def write(self, path: str, data: bytes | memoryview) -> None:
        body = bytes(data)
        self._wait(self._fs._pipe_file(path, body), 2 * SILENCE_SECONDS + len(body) / _SLOWEST_BYTES_A_SECOND)

    def delete(self, paths: Sequence[str]) -> None:
        if len(paths) == 1:
            self._wait(self._request("delete_object", paths[0]))
            return
        keys = {"Objects": [{"Key": path.partition("/")[2]} for path in paths], "Quiet": True}
        answer = self._wait(self._request("delete_objects", paths[0].partition("/")[0], Delete=keys))
        for error in answer.get("Errors", ()):
            if error.get("Code") != "NoSuchKey":
                kind = PermissionError if error.get("Code") == "AccessDenied" else OSError
                raise kind(f"{error.get('Key')}: {error.get('Message')}")

    def _pages(self, path: str, **arguments: str) -> Iterator[Any]:
        bucket, _, folder = path.partition("/")
        arguments |= {"Prefix": f"{folder}/", **self._fs.req_kw}
        while True:
            page = self._wait(self._request("list_objects_v2", bucket, **arguments))
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    async def _request(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, _, key = path.partition("/")
        try:
            return await self._fs._call_s3(method, Bucket=bucket, **({"Key": key} if key else {}), **arguments)
        except FileNotFoundError as error:
            if not key or getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "NoSuchBucket":
                raise OSError(f"there is no bucket {bucket!r}") from None
            raise

    def _wait(self, request: Coroutine[None, None, T], seconds: float = math.inf) -> T:
        future = asyncio.run_coroutine_threadsafe(request, self._fs.loop)
        started = time.monotonic()
        try:
            while not concurrent.futures.wait([future], 0.25).done:
                waited = time.monotonic() - started
                if waited > seconds or (waited > _HURRIED_SECONDS and self._hurried()):
                    raise TimeoutError(f"no answer in {waited:.0f} s")
            return future.result()
        finally:
            future.cancel()
