"""What saves and resumes return, log and draw."""

import logging
from pathlib import Path

import optstate
import pytest
import torch


def build(size=600):
    model = torch.nn.Linear(size, size)
    optimizer = torch.optim.AdamW(model.parameters())
    return optstate.Checkpoint(model=model, optimizer=optimizer), model, optimizer


def test_each_way_to_save_returns_its_bytes_and_seconds():
    checkpoint, model, optimizer = build()
    reports = {
        "a": checkpoint.save("a"),
        "b": checkpoint.save_async("b").wait(),
        "c": checkpoint.save_async("c", overlap=True).wait(),
        "d": optstate.save("d", optimizer, model.named_parameters()),
    }
    for name, report in reports.items():
        assert isinstance(report, optstate.SaveReport)
        assert report.bytes == Path(name).stat().st_size
        assert 0 < report.seconds_blocked <= report.seconds
        assert (report.seconds_blocked == report.seconds) == (name in "ad")
    assert str(reports["a"]).startswith("1.4 MB in ")
    assert checkpoint.load("a").seconds > 0


def test_a_directory_s_totals_outlast_it():
    checkpoint, *_ = build()
    with optstate.CheckpointDirectory("run") as directory:
        first = directory.save(1, checkpoint)
        assert directory.totals() == optstate.SaveTotals(
            first.bytes, first.seconds, first.seconds, saves=1
        )
        directory.save_async(2, checkpoint)
    assert (directory.totals().saves, directory.totals().bytes) == (2, 2 * first.bytes)


def test_each_save_and_resume_logs_one_line(caplog):
    checkpoint, *_ = build()
    checkpoint.save("unheard.optstate")
    caplog.set_level(logging.INFO, "optstate")
    with optstate.CheckpointDirectory("run") as directory:
        directory.resume(checkpoint)
        directory.save(1, checkpoint)
        directory.save_async(2, checkpoint)
        directory.wait()
        directory.path_of(2).write_bytes(directory.path_of(2).read_bytes()[:-1] + b"\x7f")
        with pytest.warns(UserWarning, match="passed over"):
            assert directory.resume(checkpoint).report.seconds > 0
        with pytest.raises(optstate.Error):
            directory.save(0, checkpoint)
    checkpoint.save("100%s.pt")
    checkpoint.load("100%s.pt", dry_run=True)
    checkpoint.load("100%s.pt")
    assert {record.name for record in caplog.records} == {"optstate"}
    assert [line.partition(":")[0].replace(f"{Path.cwd()}/", "") for line in caplog.messages] == [
        "found no checkpoint in run, so the run starts afresh",
        "saved run/step-000000001.optstate",
        "saved run/step-000000002.optstate",
        "resumed step 1 from run",
        "saved 100%s.pt",
        "loaded 100%s.pt",
    ]
    assert all("1.4 MB in " in line for line in caplog.messages[1:])


def test_progress_true_draws_a_bar_to_its_end_and_false_draws_none(capsys):
    checkpoint, *_ = build(2000)
    checkpoint.save("a.optstate", progress=False)
    assert capsys.readouterr().err == ""
    calls = {
        "saving": lambda: checkpoint.save_async("a.optstate", progress=True).wait(),
        "loading": lambda: checkpoint.load("a.optstate", progress=True),
        "reading": lambda: optstate.read("a.optstate", progress=True),
    }
    for label, call in calls.items():
        call()
        drawn = capsys.readouterr().err
        assert drawn.count("\n") == 1
        assert drawn.rpartition("\r")[2].startswith(f"{label}: 100%")
