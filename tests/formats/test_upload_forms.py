"""A file that was uploaded whole, and the same file in two parts, both open."""

import shutil
from pathlib import Path

from typicality_service.store.store import Store, open_object_store


def test_whole_and_multipart_uploads_open(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("uploads.zip"), tmp_path)
    uploads = Store(open_object_store(tmp_path)).uploads
    upload_ids = [path.name for path in tmp_path.glob("default/uploads/*")]
    assert sorted(upload_id[64:] for upload_id in upload_ids) == ["-2.csv", ".csv"]
    for upload_id in upload_ids:
        with uploads.open_upload(upload_id) as path:
            assert path.read_bytes() == b"a,b\n" + b"1,2\n" * 20_000
