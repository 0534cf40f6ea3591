"""The cases that take too long for CI. `./dev stores` runs them."""

import json
import os
import signal
from pathlib import Path

import pytest
import s3_worker
import torch
from common import assert_same
from conftest import torchrun
from store_fixtures import Run

pytest_plugins = ["store_fixtures"]


@pytest.mark.parametrize(
    ("operation", "key"),
    [("part", "step-000000003.optstate/rank-1"), ("put", "step-000000003.optstate/manifest")],
)
def test_three_ranks_that_are_killed_in_a_save_resume_exactly_on_two(store, operation, key):
    def kill_all(request):
        for file in Path().glob("*-of-3/pid"):
            os.kill(int(file.read_text()), signal.SIGKILL)
        return "drop"

    command = [s3_worker.__file__, store.url, json.dumps(store.options), 5]
    store.proxy.spoil(operation, kill_all, key=key, after=operation == "part")
    torchrun(3, *command, status=1)
    assert bool(store.uploads()) == (operation == "part")
    step_bytes = sum(store.client.du(f"{store.folder}/step-000000002.optstate", False).values())

    store.proxy.requests.clear()
    torchrun(2, *command)
    model = s3_worker.build(3)
    optimizer = s3_worker.optimizer_of(model)
    for _ in range(5):
        s3_worker.step(model, optimizer)
    expected = {"resumed": 2, "state": s3_worker.state_of(model, optimizer)}
    assert_same(torch.load("0-of-2/result.pt"), expected)

    # Each rank reads its own half and the chunks at its edges.
    assert step_bytes <= sum(request.size for request in store.proxy.seen("get")) < 1.3 * step_bytes
    assert store.uploads() == []
    assert [key.split("/")[0] for key in store.objects()] == [
        "optstate-record",
        "step-000000003.optstate.set-aside",  # The killed save's last request might still arrive.
        *["step-000000004.optstate"] * 3,
        *["step-000000005.optstate"] * 3,
    ]
    assert {path.name for path in Path().glob("*/*")} == {"pid", "result.pt"}


def test_a_listing_of_several_pages_is_read_to_its_end(store):
    store.client.pipe({f"{store.folder}/log-{number}": b"" for number in range(2100)})
    with store.directory() as directory:
        directory.save(7, Run(1).checkpoint)
    store.proxy.requests.clear()
    assert store.directory(read_only=True).steps() == [7]
    assert len(store.proxy.seen("list")) >= 3
