"""How many bytes travel to and from S3, and in how many requests at a time."""

import contextlib
import io
import itertools
import mmap
import re
import resource
import threading
from pathlib import Path

import pytest
from store_fixtures import LARGE, MIB, Run, failure

pytest_plugins = ["store_fixtures"]

HUGE = 4 * LARGE  # More than a load keeps without asking whether memory has room.


@contextlib.contextmanager
def memory_nearly_used_up():
    """Under a limit on address space, of which less than an eighth is left."""
    old = resource.getrlimit(resource.RLIMIT_AS)
    with mmap.mmap(-1, 16 << 30, flags=mmap.MAP_PRIVATE, prot=0):
        used = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30), old[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, old)


def downloads_of(store):
    """As a multiple of the object's size."""
    return sum(get.size for get in store.proxy.seen("get")) / store.client.size(store.file)


@pytest.mark.parametrize(
    ("suffix", "compress", "has_memory"),
    [("optstate", False, True), ("optstate", True, False), ("pt", False, False)],
)
def test_a_load_over_live_state_downloads_each_byte_once(store, suffix, compress, has_memory):
    store.file = f"{store.url}/run.{suffix}"
    saved, live = Run(1, size=HUGE), Run(3, size=HUGE)
    store.save(saved, compress=compress)
    with contextlib.nullcontext() if has_memory else memory_nearly_used_up():
        store.load(live)
    live.assert_equals(saved)
    assert 1 <= downloads_of(store) < 1.02


def test_live_state_stays_whole_if_the_very_last_request_fails(store):
    store.save(Run(1, size=HUGE))
    store.load(Run(3, size=HUGE))
    store.proxy.spoil("get", (403, "AccessDenied", ""), after=len(store.proxy.seen("get")) - 1)
    live = Run(3, size=HUGE)
    failure("io", store.load, live)
    live.assert_equals(Run(3, size=HUGE))


def test_with_no_room_anywhere_the_rest_is_downloaded_again(store, monkeypatch):
    saved, live = Run(1, size=HUGE), Run(3, size=HUGE)
    store.save(saved)
    monkeypatch.setenv("TMPDIR", "missing")
    with memory_nearly_used_up():
        store.load(live)
        live.assert_equals(saved)
        assert 1.2 < downloads_of(store) < 1.6

        last = len(store.proxy.seen("get")) - 1
        store.proxy.spoil("get", lambda request: store.save_elsewhere(Run(2)), after=last)
        assert "replaced" in str(failure("partly_loaded", store.load, live))


def test_max_threads_raises_the_number_of_requests_at_a_time(store):
    store.save(Run(1, size=HUGE))
    together, count = threading.Barrier(12, timeout=20), itertools.count()

    def wait_for_the_others(request):
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        if last - first > MIB and next(count) < together.parties:
            together.wait()

    store.proxy.spoil("get", wait_for_the_others, times=99)
    store.load(Run(3, size=HUGE), max_threads=12)
    assert next(count) >= 12 and not together.broken


@pytest.mark.parametrize("size", [10, 750_000, LARGE])
def test_a_compressed_save_uploads_the_bytes_that_a_file_gets(each_store, size):
    run, file = Run(1, size=size), io.BytesIO()
    each_store.save(run, compress=True)
    run.checkpoint.save(file, compress=True)
    assert each_store.client.cat_file(each_store.file) == file.getvalue()
    assert each_store.uploads() == []
    each_store.assert_holds(run)
