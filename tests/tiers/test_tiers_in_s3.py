"""Durable copies in a real S3 server."""

import json
import sys

import optstate
import pytest
from conftest import run
from processes import on_ranks
from tiers.job import Job, directory, wipe

pytest_plugins = ["storage.store_fixtures"]

NEVER_CLOSES = """
import json, optstate, sys, torch
run = optstate.CheckpointDirectory(
    sys.argv[1], storage_options=json.loads(sys.argv[2]), local="node", durable_every=0
)
run.save(3, optstate.Checkpoint(state={"values": torch.arange(3_000_000)}))
"""


def test_ranks_copy_to_a_store_that_refuses_at_first_and_resume_from_it(minio_store):
    where = {"path": minio_store.url, "storage_options": minio_store.options, "durable_every": 2}
    minio_store.proxy.spoil("put", (403, "QuotaExceeded", "Full"), key="rank-1.", times=1)

    def train():
        job = Job()
        with pytest.warns(UserWarning, match="cannot copy step 2"), directory("ab", **where) as run:
            job.train(run, 2)
            while not run.steps():
                pass
            return job.train(run, 3)[3]

    def resume():
        job = Job()
        with pytest.warns(UserWarning, match="durable copy"), directory("ab", **where) as run:
            assert (run.resume(job.checkpoint).step, run.steps()) == (3, [2, 3])
        return job.digest()

    digests = on_ranks(2, train)
    wipe("a", "b")
    assert on_ranks(2, resume) == digests


def test_a_program_that_ends_without_closing_still_copies_its_last_step(minio_store):
    run(sys.executable, "-c", NEVER_CLOSES, minio_store.url, json.dumps(minio_store.options))
    copy = optstate.read(minio_store.directory().path_of(3), storage_options=minio_store.options)
    assert copy["state"]["values"][-1] == 2_999_999
