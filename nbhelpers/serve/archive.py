"""Fetch a large archive over a bad connection, and unpack it without trusting it."""

import gzip
import tarfile
import time
import zlib
from pathlib import Path, PurePosixPath

import httpx
from tqdm.utils import CallbackIOWrapper

from nbhelpers._core.console import Progress, shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers.workspace import Artifact, Workspace, digest, require_disk

ATTEMPTS_WITHOUT_PROGRESS = 3


def fetch(workspace: Workspace, url: str, expected_bytes: float) -> Artifact:
    """The unpacked content of a .tar.gz. The archive itself is deleted once that is whole."""
    if not hasattr(tarfile, "data_filter"):
        raise CookbookError("Unpacking an archive safely needs Python 3.11.4 or newer.")
    path = workspace.root / "downloads" / f"{digest(url)[:12]}.tar.gz"

    def build(folder: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        held = path.stat().st_size if path.exists() else 0
        require_disk(folder, 2.2 * expected_bytes - held, "The archive and its content")
        download(url, path)
        unpack(path, folder)
        path.unlink()

    return workspace.make("archives", url.rpartition("/")[2], {"url": url}, build)


def download(url: str, path: Path) -> None:
    """Add to `path` what it lacks. A later call goes on from where this one stopped."""
    path.touch()
    failures, most = 0, path.stat().st_size
    with Progress(desc="Downloading", unit="B", unit_scale=True) as bar:
        while True:
            try:
                return _download_rest(url, path, bar)
            except httpx.TransportError as error:
                failures = 0 if path.stat().st_size > most else failures + 1
                most = max(most, path.stat().st_size)
                if failures >= ATTEMPTS_WITHOUT_PROGRESS:
                    raise CookbookError(
                        f"The download keeps failing ({error}). Check the network and run again: "
                        "it goes on from where it stopped."
                    ) from error
                time.sleep(failures)


def _download_rest(url: str, path: Path, bar: Progress) -> None:
    held, version_file = path.stat().st_size, path.with_suffix(".version")
    headers = {"Accept-Encoding": "identity"}
    if held:
        headers["Range"] = f"bytes={held}-"
        if version_file.exists() and (version := version_file.read_text()):
            headers["If-Range"] = version  # a file that has changed comes whole
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as reply:
        if reply.status_code == 416 and held:
            return  # nothing is left; unpacking checks what we hold
        if reply.status_code not in (200, 206):
            raise CookbookError(f"{url} answered HTTP {reply.status_code}. Check the address.")
        start = 0
        if reply.status_code == 206:
            start = int(reply.headers["content-range"].split()[1].partition("-")[0])
        remaining = int(reply.headers.get("content-length", 0))
        require_disk(path.parent, start + remaining - held, "The archive")
        bar.total, bar.n = (start + remaining) or None, start
        with path.open("r+b") as file:
            file.truncate(file.seek(start))
            version_file.write_text(
                reply.headers.get("etag") or reply.headers.get("last-modified", "")
            )
            for chunk in reply.iter_raw():
                bar.update(file.write(chunk))


def unpack(path: Path, folder: Path) -> None:
    def checked(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        if PurePosixPath(member.name).is_absolute():  # the standard filter would quietly re-root it
            raise tarfile.AbsolutePathError(member)
        require_disk(folder, member.size, member.name)
        return tarfile.data_filter(member, destination)

    bar = Progress(total=path.stat().st_size, desc="Unpacking", unit="B", unit_scale=True)
    try:
        with bar, path.open("rb") as file, gzip.open(CallbackIOWrapper(bar.update, file)) as stream:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                archive.extractall(folder, filter=checked)
            while stream.read(2**20):  # gzip's checksum is at the very end
                pass
    except tarfile.FilterError as error:
        path.unlink()
        raise CookbookError(
            f"The archive is unsafe, and was deleted: {shorten(str(error))}."
        ) from error
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        path.unlink()
        raise CookbookError(
            "The archive is truncated or damaged, and was deleted. Run again."
        ) from error
