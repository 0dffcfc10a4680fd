"""Send an upload to the service, in one request or in resumable parts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from typicality.client.transport import Transport
from typicality.client.upload import Upload
from typicality.core.progress import ProgressCallback
from typicality.errors import NotFoundError, ServiceError

# A further pass is needed only if garbage collection deletes the parts while the upload is paused.
MAX_PASS_COUNT = 3


class Uploader:
    """Sends what the service lacks of `upload`. The service holds all state, so any process can resume."""

    def __init__(self, transport: Transport, upload: Upload, on_progress: ProgressCallback) -> None:
        self.transport = transport
        self.upload = upload
        self.manifest = upload.manifest
        self.on_progress = on_progress

    def send_if_missing(self) -> None:
        with suppress(NotFoundError):
            self.transport.send_request("GET", f"/uploads/{self.upload.id}")
            return
        if self.upload.is_multipart:
            self._send_multipart()
        else:
            query = {"format": self.manifest["format"], "sha256": self.manifest["parts"][0]}
            self._send_part("POST", "/uploads", 0, next(self.upload.iter_parts()), params=query)

    def _send_multipart(self) -> None:
        """Send one part at a time, so that an interruption loses at most one."""
        pass_count = 0
        while missing_parts := self._submit_manifest():
            if pass_count == MAX_PASS_COUNT:
                raise ServiceError(
                    f"the service lacks {len(missing_parts)} parts of the upload {self.upload.id} after "
                    f"{pass_count} attempts; the file may have changed, or `typicality collect` deleted them"
                )
            pass_count += 1
            with suppress(NotFoundError):
                for index, part in enumerate(self.upload.iter_parts()):
                    if index in missing_parts:
                        self._send_part("PUT", f"/uploads/{self.upload.id}/parts/{index}", index, part)

    def _submit_manifest(self) -> set[int]:
        """Return the indices of the missing parts. If there are none, the service commits the upload."""
        response = self.transport.send_request("POST", "/uploads/multipart", json=self.manifest)
        return set(response.json()["missing_parts"])

    def _send_part(self, method: str, path: str, index: int, part: list[bytes], **options: Any) -> None:
        def iter_chunks() -> Iterator[bytes]:
            offset = index * self.manifest["part_size"]
            for chunk in part:
                offset += len(chunk)
                self.on_progress("upload", offset / self.manifest["size"])
                yield chunk

        headers = {"Content-Length": str(sum(map(len, part)))}
        self.transport.send_request(method, path, body=iter_chunks, headers=headers, **options)
