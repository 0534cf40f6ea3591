"""The tests' own server must not fail them by chance."""

import contextlib
import shutil

import pytest

s3fs = pytest.importorskip("s3fs")

from storage import s3_server  # noqa: E402


def crashing(times):
    crashes = iter(range(times))

    @contextlib.contextmanager
    def launch(folder):
        with s3_server._launch_minio(folder) as (port, command, environment):
            has_luck = next(crashes, None) is None
            yield port, command if has_luck else ["sh", "-c", "echo fatal; exit 2"], environment

    return launch


@pytest.mark.skipif(shutil.which("minio") is None, reason="MinIO is not installed")
def test_a_server_that_crashes_while_it_starts_is_started_again(tmp_path):
    with s3_server._serving(tmp_path, crashing(2)) as port:
        assert s3fs.S3FileSystem(**s3_server.options_for(port)).ls("") == ["bucket"]


def test_a_server_that_never_starts_shows_its_log(tmp_path):
    with pytest.raises(RuntimeError, match="fatal"), s3_server._serving(tmp_path, crashing(3)):
        pass
