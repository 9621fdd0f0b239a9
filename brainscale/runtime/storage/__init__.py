"""The one fsspec layer. Every location is a path or a URL, and every write is whole or absent."""

import errno
import io
import itertools
import json
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from glob import escape, has_magic
from pathlib import Path
from typing import IO, Any, cast

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from brainscale.errors import BrainscaleError, DamagedError, StorageError, UserError
from brainscale.runtime.storage import local, s3, survey

_BLOCK_BYTES = 2**24
_THREADS = 16
_LOCAL = LocalFileSystem()
# Object stores whose ETag changes with every write.
_WITH_ETAGS = (*s3.SCHEMES, "gs://", "gcs://", "az://", "abfs://", "abfss://")
_kept_files: ContextVar[dict[str, bytes] | None] = ContextVar("kept_files", default=None)


def absolute(location: str) -> str:
    """The same location in a form that holds in another working directory."""
    return location.rstrip("/") if "://" in location else os.path.abspath(os.path.expanduser(location))


def join(root: str, *names: str) -> str:
    for name in names:
        root = name if "://" in name or name.startswith("/") else f"{root.rstrip('/')}/{name}"
    if "://" in root and "/../" in root:  # object stores take ".." for a name
        scheme, rest = root.split("://", 1)
        return f"{scheme}://{posixpath.normpath(rest)}"
    return root


def redact(text: str) -> str:
    """Removes passwords and signed queries from the URLs in `text`."""
    text = re.sub(rf"(s3a?://{s3.OPTIONS})(?![^/\s]*@)|(://)[^/\s]+@", r"\1\2", text)
    return re.sub(r"(https?://[^\s?]+)\?[^\s=]+=\S*", r"\1", text)


def without_options(url: str) -> str:
    """The same for every identity that reaches the location."""
    return re.sub(r"(?<=://)[^/]+@", "", url)


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest(value: Any) -> str:
    """The checksum of anything that JSON can hold."""
    return checksum(json.dumps(value, sort_keys=True).encode())


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if "://" not in url:
        return _LOCAL, _LOCAL._strip_protocol(url)
    if url.startswith(s3.SCHEMES):
        client, path = s3.client(url)
        return client.fs, path
    try:
        fs, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"{url}: {error}. Check the URL.") from error
    fs.invalidate_cache(path)  # many keep their listings for good, and would miss what other jobs write
    return fs, path


@contextmanager
def _access(url: str, verb: str, surveyed: bool = True) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    """Names the location and the cause of any failure but an absent or an existing file."""
    try:
        if verb == "read" and surveyed:
            _survey_file(url)
        yield filesystem(url)
    except (BrainscaleError, FileExistsError):
        raise
    except Exception as error:  # each file system raises its own client's exceptions
        if isinstance(error, FileNotFoundError) and verb != "write":
            raise
        survey.spoil(url)
        message = f"Cannot {verb} {url}: {str(error).rstrip('.') or type(error).__name__}."
        is_refusal = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS
        is_misplaced = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        if is_refusal or is_misplaced or "credential" in str(error).lower():
            remedy = "the bucket, its policy and the AWS_* credentials" if "://" in url else "its permissions"
            remedy = "your token (`hf auth login`)" if url.startswith("hf://") else remedy
            raise UserError(f"{message} Check the location and {remedy}.") from error
        raise StorageError(message) from error


def read(url: str, start: int | None = None, end: int | None = None) -> bytes:
    kept = _kept_files.get()
    if kept and url in kept:
        return kept[url][start:end]
    with _access(url, "read") as (fs, path):
        data = local.with_fresh_handle(lambda: fs.cat_file(path, start=start, end=end))
    is_whole = not start and (end is None or len(data) < end)
    if kept is not None and is_whole and len(data) < _BLOCK_BYTES:
        kept[url] = data
    return data


def read_block(url: str, start: int, end: int) -> bytes | memoryview:
    """`read` for the bulk of a store's bytes, which the caller checks. A missing file gives none."""
    with suppress(FileNotFoundError), _access(url, "read") as (fs, path):
        if isinstance(fs, LocalFileSystem):
            return local.with_fresh_handle(lambda: local.read_block(path, start, end))
        data = s3.client(url)[0].read_block(path, start, end) if url.startswith(s3.SCHEMES) else None
        return read(url, start, end) if data is None else data
    return b""


@contextmanager
def reading_once() -> Iterator[None]:
    """Within it, this thread fetches a small file only once."""
    token = _kept_files.set({})
    try:
        yield
    finally:
        _kept_files.reset(token)


def read_input(url: str) -> bytes:
    """Reads a file that the user named."""
    try:
        return read(url)
    except FileNotFoundError:
        raise UserError(f"{url} does not exist. Check the path.") from None


def read_checked(url: str, expected: str, start: int | None = None, end: int | None = None) -> bytes:
    """Reads bytes whose checksum is known. They are fetched a second time before they count as damaged."""
    for _ in range(2):
        try:
            data = read(url, start, end)
        except FileNotFoundError:
            problem = "is missing"
        else:
            if checksum(data) == expected:
                return data
            problem = "is cut short" if end and len(data) < end - (start or 0) else "fails its checksum"
    raise DamagedError(f"{url} {problem}")


class _Stream(io.BufferedIOBase):
    """Tells a failure of storage from a fault in the file, which a decoder could not."""

    def __init__(self, url: str, file: IO[bytes]) -> None:
        self._url, self._file = url, file

    def read(self, size: int | None = -1) -> bytes:
        with _access(self._url, "read"):
            return self._file.read(-1 if size is None else size)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def close(self) -> None:
        self._file.close()


def open_stream(url: str, block_size: int) -> IO[bytes]:
    with _access(url, "read") as (fs, path):
        return cast(IO[bytes], _Stream(url, fs.open(path, "rb", block_size=block_size)))


def file_checksum(url: str) -> str:
    """Holds one block of the file at a time."""
    state = xxhash.xxh3_128()
    if url.startswith(s3.SCHEMES):  # where a stream would first ask for the size
        for start in itertools.count(0, _BLOCK_BYTES):
            state.update(block := read(url, start, start + _BLOCK_BYTES))
            if len(block) < _BLOCK_BYTES:
                return state.hexdigest()
    with open_stream(url, _BLOCK_BYTES) as file:
        while block := file.read(_BLOCK_BYTES):
            state.update(block)
    return state.hexdigest()


@contextmanager
def local_copies(urls: list[str]) -> Iterator[list[str]]:
    """Paths in one folder, for libraries that read only local files."""
    if isinstance(filesystem(urls[0])[0], LocalFileSystem):
        for url in urls:
            _survey_file(url)
        yield [filesystem(url)[1] for url in urls]
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, url.rsplit("/")[-1]) for url in urls]
        for url, copy in zip(urls, paths, strict=True):
            with _access(url, "read") as (fs, path):
                fs.get_file(path, copy)
        yield paths


@contextmanager
def checked_copy(url: str, expected: str) -> Iterator[str]:
    """`read_checked` for a large file: the path of a local copy, or of the file itself."""
    for _ in range(2):
        with ExitStack() as stack:
            try:
                (path,) = stack.enter_context(local_copies([url]))
                problem = None if file_checksum(path) == expected else "fails its checksum"
            except FileNotFoundError:
                problem = "is missing"
            if problem is None:
                yield path
                return
    raise DamagedError(f"{url} {problem}")


def write(url: str, data: bytes | bytearray, *, exclusive: bool = False) -> str | None:
    """With `exclusive`, raises FileExistsError unless this call created the file.

    Returns the version that a bucket with versions gave it.
    """
    with _access(url, "write") as (fs, path):
        if isinstance(fs, LocalFileSystem):
            local.write(Path(path), lambda file: file.write(data), exclusive)
            return None
        try:
            response = fs.pipe_file(path, data, mode="create" if exclusive else "overwrite")
        except OSError as error:
            # s3fs passes S3's refusal of a conditional write on as "invalid argument".
            if exclusive and exists(url):
                raise FileExistsError(url) from error
            raise
        return response.get("VersionId") if response and url.startswith(s3.SCHEMES) else None


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    """For a file that is made piece by piece. It appears at `url` only once it is whole."""
    with tempfile.NamedTemporaryFile() as file:

        def copy(target: IO[bytes]) -> None:
            with open(file.name, "rb") as source:
                shutil.copyfileobj(source, target)

        yield file
        file.flush()
        with _access(url, "write") as (fs, path):
            if isinstance(fs, LocalFileSystem):
                local.write(Path(path), copy)
            else:
                fs.put_file(file.name, path)


def write_json(url: str, value: Any) -> None:
    write(url, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False).encode() + b"\n")


def read_json(url: str) -> Any:
    try:
        return json.loads(read(url))
    except ValueError as error:
        raise DamagedError(f"{url} is not valid JSON: {error}") from error


def check_format(description: Any, url: str, kind: str, version: int, oldest: int | None = None) -> None:
    if not isinstance(description, dict) or description.get("format") != kind:
        raise UserError(f"{url} does not describe a {kind.replace('-', ' ')}. Check the location.")
    if (found := description.get("format_version")) not in range(oldest or version, version + 1):
        raise UserError(
            f"{url} has format version {found}, and this release reads {version}. Upgrade brainscale."
        )


def read_versioned(url: str, kind: str, version: int, oldest: int | None = None) -> dict[str, Any]:
    """Reads the JSON file that describes a store or a model."""
    description = read_json(url)
    check_format(description, url, kind, version, oldest)
    return description


def info(url: str) -> dict[str, Any]:
    with _access(url, "read") as (fs, path):
        return fs.info(path)


def exists(url: str) -> bool:
    """Unlike fsspec's, this does not take a failed request for an absent file."""
    try:
        return bool(info(url))
    except FileNotFoundError:
        return False


def stamp(url: str) -> str:
    """Changes whenever the content at `url` does. It may change at other times too.

    Size and modification time are not enough: files unpacked from one archive share both. That is all that a
    web or SFTP server tells, so files there are read.
    """
    found = _surveyed_stamp(url)
    if found is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    return found


def _surveyed_stamp(url: str) -> str | None:
    return survey.asked("stamp", url, lambda: survey.listed_stamp(url) or _stamp(url))


def _stamp(url: str) -> str | None:
    with suppress(FileNotFoundError), _access(url, "read", surveyed=False) as (fs, path):
        if isinstance(fs, LocalFileSystem):
            return local.with_fresh_handle(lambda: local.stamp(path))
        details = fs.info(path) if url.startswith(_WITH_ETAGS) else {}
        if details.get("type") == "directory":
            return "folder"
        return _tagged(details) or file_checksum(url)
    return None


def _tagged(details: dict[str, Any]) -> str | None:
    tag = details.get("ETag") or details.get("etag")
    return f"{details['size']} {tag}" if tag else None


def _survey_file(url: str) -> None:
    if survey.current(url):
        # A failure spoils the survey, and the read itself says what is wrong.
        with suppress(BrainscaleError):
            _surveyed_stamp(url)


def is_unchanged(answers: survey.Answers) -> bool:
    """Whether storage would give a survey the same answers now."""
    questions: dict[str, Callable[[str], Any]] = {
        "names": names,
        "glob": lambda question: glob(*question.split("\0")),
        "stamp": _surveyed_stamp,
    }
    with survey.surveying(), ThreadPoolExecutor(_THREADS) as pool:
        for kind, ask in questions.items():
            before = answers.get(kind, {})
            # Threads hide a server's delay, but cost more than a local question does.
            now = pool.map(ask, before) if any("://" in url for url in before) else map(ask, before)
            if list(now) != list(before.values()):
                return False
    return True


def names(folder: str) -> list[str]:
    """The sorted names in a folder, which may be absent."""
    return list(survey.asked("names", folder, lambda: _names(folder)))


def _names(folder: str) -> list[str]:
    found = []
    current = survey.current(folder)
    with suppress(FileNotFoundError), _access(folder, "list") as (fs, path):
        if isinstance(fs, LocalFileSystem):
            found = sorted(os.listdir(path)) if not os.path.isfile(path) else []
        elif folder.startswith(s3.SCHEMES):
            entries = s3.client(folder)[0].listing(path)
            found = sorted(entries)
            if current:
                current.listed.update({join(folder, name): _tagged(each) for name, each in entries.items()})
        else:
            inside = {name.rstrip("/") for name in fs.ls(path, detail=False)} - {path.rstrip("/")}
            found = sorted({name.rsplit("/", 1)[-1] for name in inside})
    if current:
        current.folders[folder.rstrip("/")] = found
    return found


def sizes(folder: str) -> dict[str, int]:
    """The bytes of every file under a folder, by its path from there."""
    survey.spoil(folder)
    with _access(folder, "list") as (fs, path):
        return {
            name.removeprefix(f"{path}/"): entry["size"] for name, entry in fs.find(path, detail=True).items()
        }


def glob(root: str, pattern: str) -> list[str]:
    """The sorted matches, relative to `root`."""
    return list(survey.asked("glob", f"{root}\0{pattern}", lambda: _glob(root, pattern)))


def _glob(root: str, pattern: str) -> list[str]:
    with suppress(FileNotFoundError), _access(root, "list") as (fs, path):
        if root.startswith(s3.SCHEMES):
            return _glob_in_bucket(root.rstrip("/"), posixpath.normpath(pattern))
        fs.info(path)  # glob would take a refusal for an empty folder
        if not isinstance(fs, LocalFileSystem):
            prefix = path.rstrip("/") + "/"
            return sorted(match.removeprefix(prefix) for match in fs.glob(escape(prefix) + pattern))
        inner, last = posixpath.split(pattern)
        current = survey.current(root)
        if not current or has_magic(inner) or last == "**" or not has_magic(last):
            return local.glob(path, pattern)
        # A plan may match a pattern for each recording, all in one large folder.
        folder = join(root, inner).rstrip("/")
        inside = current.folders.get(folder) or _names(f"{folder}/")
        return [posixpath.join(inner, name) for name in s3.matching(inside, last)]
    return []


def _glob_in_bucket(root: str, pattern: str) -> list[str]:
    client, path = s3.client(root)
    current = survey.current(root)

    def names_in(folder: str, start: str) -> list[str]:
        known = current and current.folders.get(root + folder.removeprefix(path))
        return known or sorted(client.listing(folder, start))

    def deep(folder: str, rest: str) -> list[str]:
        return client.fs.glob(f"{escape(folder)}/{rest}")

    return sorted(match.removeprefix(f"{path}/") for match in s3.walk(path, pattern, names_in, deep))


def remove(url: str) -> None:
    """Removes a file, if it is there."""
    with suppress(FileNotFoundError), _access(url, "delete") as (fs, path):
        fs.rm_file(path)


def remove_version(url: str, version: str) -> None:
    """Removes for good a version that `write` returned."""
    with suppress(FileNotFoundError), _access(url, "delete") as (fs, path):
        fs.remove_version(path, version)


def remove_folder(folder: str) -> None:
    """File by file, because fsspec's `rm` would expand wildcards in the folder's name."""
    for name in sizes(folder):
        remove(join(folder, name))
    fs, path = filesystem(folder)
    if isinstance(fs, LocalFileSystem):
        shutil.rmtree(path, ignore_errors=True)


def check_writable(folder: str) -> None:
    probe = join(folder, f".write-check-{uuid.uuid4().hex}")
    write(probe, b"")
    remove(probe)
