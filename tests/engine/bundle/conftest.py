import pytest

from tests.buckets import serve_bucket


@pytest.fixture
def bucket():
    with serve_bucket() as bucket:
        yield bucket
