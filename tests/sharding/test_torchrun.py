"""The example trainer, as real processes."""

import json
import os
import socket
import subprocess
from pathlib import Path

import torch
from conftest import BUILD, optstate, run, torchrun

TRAINER = BUILD / "bin/sharded_trainer"
AT_10, AT_20 = "step-000000010.optstate", "step-000000020.optstate"


def test_four_ranks_resume_on_one_three_and_six_as_if_never_sharded():
    run(TRAINER, "alone", 20)
    torchrun(4, "--no-python", TRAINER, "four", 10)
    assert len(list(Path("four", AT_10).iterdir())) == 5
    for size in (1, 3, 6):
        run("cp", "-r", "four", size)
        assert f"from step 10 on {size} ranks" in torchrun(size, "--no-python", TRAINER, size, 20)
        assert optstate("diff", f"alone/{AT_20}", f"{size}/{AT_20}") == "no differences\n"
    assert "elements differ" in optstate("diff", f"four/{AT_10}", f"6/{AT_20}", status=1)

    tree = optstate("inspect", f"four/{AT_10}")
    assert "optstate sharded" in tree
    assert "exp_avg: float32[1001, 64]\n      shard [0:250, 0:64]\n      shard [250:500," in tree
    users = json.loads(optstate("inspect", "--json", f"four/{AT_10}"))["other"]["model"]["users"]
    assert users["shards"][3] == {"offsets": [750, 0], "sizes": [251, 64]}
    assert "follows the rules of adamw" in optstate("verify", "--finite", f"four/{AT_10}")
    for source in ("four", "alone"):
        optstate("convert", f"{source}/{AT_10}", f"{source}.pt")
    merged, whole = torch.load("four.pt"), torch.load("alone.pt")
    assert merged["model"]["users"].mean() > 0.3
    torch.testing.assert_close(merged["model"], whole["model"], rtol=0, atol=0)

    damaged = next(Path("four", AT_10).glob("rank-2.*"))
    content = bytearray(damaged.read_bytes())
    content[-5000] ^= 1
    damaged.write_bytes(content)
    assert f"of {damaged.name} differs" in optstate("verify", f"four/{AT_10}", status=1)


def test_rank_zero_hosts_the_store_where_no_launcher_does():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = [subprocess.Popen([TRAINER, "run", "10"], env={**shared, "RANK": r}) for r in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert "ok" in optstate("verify", f"run/{AT_10}")
    assert "RANK is 'x'" in run(TRAINER, "run", 10, env={**shared, "RANK": "x"}, status=1)
