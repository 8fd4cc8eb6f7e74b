import pytest


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="reviews.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
