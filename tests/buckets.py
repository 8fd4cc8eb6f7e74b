"""A real S3-compatible server on loopback, in this process, with fault injection."""

import io
import logging
import threading
from contextlib import contextmanager

import pytest
import s3fs
from moto.server import create_backend_app
from werkzeug.serving import make_server

MOCK_AWS_ENVIRONMENT = {
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Bucket:
    """moto's S3, one request at a time so that its conditional writes are atomic, as S3's are.

    Each fault is a function of a request's method, path and query. It returns the HTTP status and S3 error
    code to respond with, or a false value to let the request pass.

    Attributes:
        refusal: the request is not applied.
        drop_response: the request is applied.
        delay_write: the request is queued until `apply_delayed_writes` is called.
    """

    def __init__(self):
        self.app, self.lock = create_backend_app("s3"), threading.Lock()
        self.clear_faults()

    def clear_faults(self):
        self.refusal = self.drop_response = self.delay_write = lambda method, path, query: None
        self.delayed_writes = []

    def apply_delayed_writes(self):
        with self.lock:
            while self.delayed_writes:
                list(self.app(self.delayed_writes.pop(0), lambda *_: None))

    def enable_versioning(self):
        self.fs.call_s3(
            "put_bucket_versioning", Bucket="bucket", VersioningConfiguration={"Status": "Enabled"}
        )

    def start_upload(self, key):
        """Leave an incomplete multipart upload at `key`, as a killed writer does."""
        upload_id = self.fs.call_s3("create_multipart_upload", Bucket="bucket", Key=key)["UploadId"]
        self.fs.call_s3("upload_part", Bucket="bucket", Key=key, UploadId=upload_id, PartNumber=1, Body=b"x")

    def list_upload_keys(self):
        uploads = self.fs.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads", [])
        return sorted(upload["Key"] for upload in uploads)

    def list_noncurrent_keys(self):
        """Return the keys that have a noncurrent version or a delete marker."""
        listing = self.fs.call_s3("list_object_versions", Bucket="bucket")
        noncurrent = [version for version in listing.get("Versions", []) if not version["IsLatest"]]
        return {entry["Key"] for entry in noncurrent + listing.get("DeleteMarkers", [])}

    def __call__(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"]
        if error := self.refusal(*request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        elif error := self.delay_write(*request):
            body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            self.delayed_writes.append(environ | {"wsgi.input": io.BytesIO(body)})
        else:
            with self.lock:
                if not (error := self.drop_response(*request)):
                    return list(self.app(environ, start_response))
                list(self.app(environ, lambda *_: None))
        start_response(f"{error[0]} Refused", [("Content-Type", "application/xml"), ("Connection", "close")])
        return [f"<Error><Code>{error[1]}</Code><Message>{error[1]}</Message></Error>".encode()]


@contextmanager
def serve_bucket():
    """Yield a server with an empty s3://bucket, and point the environment to it meanwhile."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, bucket := Bucket(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    bucket.environment = MOCK_AWS_ENVIRONMENT | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in bucket.environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        bucket.fs = s3fs.S3FileSystem(use_listings_cache=False)
        bucket.fs.mkdirs("bucket", exist_ok=True)
        yield bucket
        bucket.clear_faults()
        bucket.fs.rm("bucket", recursive=True)
    server.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()
