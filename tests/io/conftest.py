import pytest

from inlier._io.options import FileOptions
from inlier._io.reading import read_table


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file and reads it with the given `FileOptions`."""

    def read_content(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, FileOptions(**options))

    return read_content
