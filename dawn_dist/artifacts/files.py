"""Whole files under one fsspec URL. A reader sees all of a file or none of it."""

import errno
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from dawn_dist import extras
from dawn_dist.artifacts.backends import Backend, Folder, Fsspec, Listed
from dawn_dist.artifacts.retry import RetryPolicy
from dawn_dist.errors import DawnError

T = TypeVar("T")
U = TypeVar("U")

_USER = re.compile(r"(?<=://)([^/@:]*(?::.*)?)@")
_QUERY = re.compile(r"\?(.*)")
_THREADS = 32
_QUEUED = 1024


class StoreError(DawnError):
    """The store cannot be reached, read or written."""


def redact(url: str) -> str:
    """`url` without its user, password and query, any of which may be a credential."""
    return _QUERY.sub("", _USER.sub("", url)) if "://" in url else url


class Files:
    """On a remote store, an operation that fails is tried again for as long as `RetryPolicy` allows."""

    def __init__(self, url: str, *, retry_at_once: bool = False) -> None:
        """`retry_at_once` is for a store that is known to exist, so that even the first operation is tried again."""
        # Many modules import this one for its error alone.
        import fsspec

        from dawn_dist.artifacts import s3

        if url.strip() in ("", "file://", "local://"):  # fsspec would take the working folder.
            raise StoreError("the store's name is empty, as from a variable that is not set; give a folder or a URL")
        self._given = url
        self.shown = redact(url)
        self.requests = 0
        """Operations so far, however many tries each took."""
        self._fences: list[Callable[[], None]] = []
        self._threads = ThreadPoolExecutor(_THREADS)
        self._own_folders: set[str] = set()
        self._counting = threading.Lock()
        self._retry_policy = RetryPolicy(reached=retry_at_once)
        on_s3 = url.startswith(("s3://", "s3a://"))
        try:
            fs, root = fsspec.url_to_fs(url, use_listings_cache=False, **(s3.options() if on_s3 else {}))
        except Exception as error:
            raise self._error("open", error) from None
        self._root = root.rstrip("/")
        self.protocols = frozenset({fs.protocol} if isinstance(fs.protocol, str) else fs.protocol)
        self.local = "file" in self.protocols
        self.url: str = root if self.local else url
        """Opens the same files from any working folder. It may hold credentials: print `shown` instead."""
        self._backend: Backend
        if on_s3:
            self._backend = s3.S3(fs, lambda: self._retry_policy.spent)
        else:
            self._backend = Folder() if self.local else Fsspec(fs, self.protocols)

    @property
    def is_down(self) -> bool:
        """Whether it has been failing for so long that nothing is tried twice any more."""
        return self._retry_policy.spent

    def give_up(self) -> None:
        """Ends all retries, now and later. An operation is still tried once, and on S3 gets a few seconds."""
        self._retry_policy.give_up()

    def read(self, name: str, span: range | None = None) -> bytes | None:
        return self._do("read", partial(_if_there, self._backend.read, self._path(name), span))

    def size(self, name: str) -> int | None:
        return self._do("read", partial(_if_there, self._backend.size, self._path(name)))

    def sizes(self, names: Sequence[str]) -> list[int | None]:
        return list(self.each(self.size, names))

    def each(self, work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """For small files, where threads only hide a remote store's latency."""
        return map(work, items) if self.local else self.in_threads(work, items)

    def in_threads(self, work: Callable[[T], U], items: Iterable[T], at_once: int = _QUEUED) -> Iterator[U]:
        """In order. All callers share one pool, which bounds the requests, so `work` must not use it in turn."""
        queue: deque[Future[U]] = deque()
        try:
            for item in items:
                queue.append(self._threads.submit(work, item))
                if len(queue) == at_once:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()
        except KeyboardInterrupt:
            self.give_up()
            raise
        finally:
            for future in queue:
                future.cancel()

    def names(self, folder: str) -> list[str]:
        found = self._do("list", partial(_if_there, self._backend.names, self._path(folder)))
        return sorted(name for name in found or () if not name.startswith("."))

    def listing(self, folder: str, *, retry: bool = True) -> list[Listed]:
        """Every file at any depth, partial ones too, by its name in the store."""
        path, start = self._path(folder), len(self._path(""))

        def walk() -> list[Listed]:
            return sorted(Listed(name[start:], size, modified) for name, size, modified in self._backend.walk(path))

        return self._do("list", walk, retry=retry)

    def write(self, name: str, data: bytes | memoryview, *, retry: bool = True, fenced: bool = True) -> None:
        attempt = partial(self._backend.write, self._own_path(name), data)
        self._do("write", attempt, retry=retry, check=self.check_fences if fenced else None)

    def delete(self, name: str, *, retry: bool = True, fenced: bool = True) -> None:
        attempt = partial(self._backend.delete, [self._own_path(name)])
        self._do("delete from", attempt, retry=retry, check=self.check_fences if fenced else None)

    def delete_all(self, names: Sequence[str]) -> None:
        """Deletes in batches, with no order within a batch."""
        for start in range(0, len(names), self._backend.batch):
            paths = [self._own_path(name) for name in names[start : start + self._backend.batch]]
            self._do("delete from", partial(self._backend.delete, paths), check=self.check_fences)

    def check_fences(self) -> None:
        for fence in tuple(self._fences):
            fence()

    @contextmanager
    def fenced(self, fence: Callable[[], None]) -> Iterator[None]:
        """While this lasts, `fence` is called before every try at a write or a deletion, and stops it by raising."""
        self._fences.append(fence)
        try:
            yield
        finally:
            self._fences.remove(fence)

    def prune(self, folder: str) -> None:
        """Removes `folder` if it is empty. An object store has none."""
        if self.local:
            with suppress(OSError):
                Path(self._path(folder)).rmdir()

    def _path(self, name: str) -> str:
        if ".." in name.split("/"):
            raise StoreError(f"{name!r} leads outside the store {self.shown}")
        return f"{self._root}/{name}"

    def _own_path(self, name: str) -> str:
        """To write or delete. A store's top folders may be links, as to a larger disk, but none below them."""
        path, folder = self._path(name), name.rpartition("/")[0]
        if self.local and "/" in folder and folder not in self._own_folders:
            if os.path.islink(self._path(folder)):  # noqa: PTH114 - a Path raises where it may not look
                raise StoreError(f"{folder} in the store {self.shown} is a link, which Dawn does not write through")
            self._own_folders.add(folder)
        return path

    def _do(
        self, verb: str, attempt: Callable[[], T], *, retry: bool = True, check: Callable[[], None] | None = None
    ) -> T:
        with self._counting:
            self.requests += 1
        try:
            return self._retry_policy.run(attempt, writes=verb == "write", retry=retry and not self.local, check=check)
        except DawnError:
            raise
        # Each file system raises its own client library's exceptions, which have no common base.
        except Exception as error:
            raise self._error(verb, error) from None

    def _error(self, verb: str, error: Exception) -> StoreError:
        cause = " ".join(self._scrubbed(str(error)).split()) or type(error).__name__
        if isinstance(error, ImportError) and self._given.startswith("s3"):
            cause = f"S3 needs s3fs; {extras.advice('s3')}"
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"{error.strerror}; make room, such as by removing old runs with `dawn gc`, then `dawn resume`"
        return StoreError(f"cannot {verb} the store {self.shown}: {cause}")

    def _scrubbed(self, text: str) -> str:
        if self.shown != self._given:
            users, queries = _USER.findall(self._given), _QUERY.findall(self._given)
            hidden = [*users, *queries, *(piece for user in users for piece in re.split("[:/]", user))]
            for secret in filter(None, hidden):
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text


def _if_there(operation: Callable[..., T], *arguments: object) -> T | None:
    try:
        return operation(*arguments)
    except FileNotFoundError:
        return None
