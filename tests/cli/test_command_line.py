import argparse
import json
from pathlib import Path

import pytest
import torch
from common import assert_same, state_by_name, trained
from conftest import BUILD, optstate, optstatec, run

NAMES = ["a.weight", "b.weight", "wide", "é😀.bias"]


def test_inspect():
    torch.save({"epoch": 2, "opt\x1b[2J": trained()[1].state_dict()}, "in.pt")
    text = optstate("inspect", "in.pt")
    assert "opt\\x1b[2J: adamw, 1 group, 4 parameters, 4 with state, step 3, 640 B\n" in text
    assert "    exp_avg: float32[6, 4]\n" in text
    assert "\x1b" not in text
    summary = json.loads(optstate("inspect", "in.pt", "--json"))
    (optimizer,) = summary["optimizers"]
    assert (optimizer["kind"], optimizer["steps"]) == ("adamw", {"min": 3, "max": 3})
    assert optimizer["params"]["wide"]["exp_avg"] == {"dtype": "float32", "shape": [3, 8]}
    assert summary["other"] == {"epoch": 2}


def test_verify_checks_rules_and_finiteness():
    state = trained()[1].state_dict()
    state["state"][1]["exp_avg"][0, :2] = torch.tensor([float("nan"), float("inf")])
    torch.save(state, "in.pt")
    assert "follows the rules of adamw" in optstate("verify", "in.pt")
    found = optstate("verify", "in.pt", "--finite", status=1)
    assert "b.weight: exp_avg has 1 NaN and 1 inf among 24 elements" in found
    del state["state"][2]["exp_avg_sq"]
    torch.save(state, "in.pt")
    assert "wide: exp_avg_sq is missing" in optstate("verify", "in.pt", status=1)
    assert "has the keys of" in optstate("verify", "in.pt", "--optimizer", "SGD", status=1)


def test_an_unknown_kind_works_unchecked():
    state = {"state": {0: {"m": torch.ones(2)}}, "param_groups": [{"rho": 1, "params": [0]}]}
    torch.save(state, "in.pt")
    assert "unchecked" in optstate("convert", "in.pt", "a.optstate", "--optimizer", "homemade")
    assert "no schema for homemade, so its rules went unchecked" in optstate("verify", "a.optstate")
    optstate("convert", "in.pt", "b.optstate", "--optimizer", "my.Mine")
    assert "no schema for my.Mine" in optstate("verify", "b.optstate", "--optimizer", "my.Mine")
    optstate("convert", "a.optstate", "out.pt")
    assert_same(torch.load("out.pt"), state)


def test_diff():
    state = trained()[1].state_dict()
    state["state"][0]["exp_avg"].zero_()
    torch.save(state, "a.pt")
    optstate("convert", "a.pt", "a.optstate")
    assert optstate("diff", "a.pt", "a.optstate") == "no differences\n"
    state["state"][0]["exp_avg"][0, :2] = torch.tensor([0.25, -0.5])
    state["param_groups"][0]["lr"] = 0.5
    state["param_groups"][0]["param_names"][2] = "narrow"
    torch.save(state, "b.pt")
    assert optstate("diff", "a.optstate", "b.pt", status=1).splitlines() == [
        "param_groups[0]: has other members",
        "param_groups[0].lr: 0.001 -> 0.5",
        "a.weight.exp_avg: 2 of 24 elements differ, by at most 0.5",
        "wide: only in the first",
        "narrow: only in the second",
        "5 differences",
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(NAMES).encode(),
        ("\ufeff" + " \r\n\r\n".join(NAMES) + "\t\r\n").encode(),
        "\r".join(NAMES).encode("utf-16"),
        "\n".join(NAMES).encode("utf-16-be"),
    ],
    ids=["plain", "windows", "utf-16", "utf-16-be"],
)
def test_names_file_key_and_renames(content):
    state = trained(named=False)[1].state_dict()
    torch.save({"run": {"opt.0": state}}, "in.pt")
    Path("names.txt").write_bytes(content)
    options = ["--key", "run.opt.0", "--names", "names.txt", "--rename", "a=b", "--rename", "b=a"]
    optstate("convert", "in.pt", "out.pt", *options)
    names = ["b.weight", "a.weight", *NAMES[2:]]
    expected = dict(zip(names, state["state"].values(), strict=True))
    assert_same(state_by_name(torch.load("out.pt")), expected)


def test_bad_input_and_wrong_usage():
    torch.save(trained(named=False)[1].state_dict(), "in.pt")
    for content, cause in [("a\nb\n\na", "line 4: a is already on line 1"), ("a", "4 parameters")]:
        Path("names.txt").write_text(content)
        error = optstate("convert", "in.pt", "out.pt", "--names", "names.txt", status=1)
        assert "names.txt" in error
        assert cause in error
    assert "nothing at the key 'x'" in optstate("inspect", "in.pt", "--key", "x", status=1)
    assert "No such file" in optstate("diff", "in.pt", "absent", status=1)
    optstate("convert", "in.pt", "out.txt", status=2)
    optstate("convert", "in.pt", "out.pt", "--rename", "a", status=2)
    optstate(status=2)
    assert not Path("out.pt").exists()


def test_a_names_file_may_be_a_pipe():
    state = trained(named=False)[1].state_dict()
    torch.save(state, "in.pt")
    optstate("convert", "in.pt", "out.pt", "--names", "/dev/stdin", input="\n".join(NAMES).encode())
    assert list(state_by_name(torch.load("out.pt"))) == NAMES


def test_a_list_or_a_huge_file_is_no_names_file_or_schema():
    torch.save(trained(named=False)[1].state_dict(), "in.pt")
    Path("names.txt").write_text("['weight',\n 'bias']")
    command = ("convert", "in.pt", "out.pt", "--names")
    assert "line 1: ['weight', is part of a Python" in optstate(*command, "names.txt", status=1)
    with open("huge", "wb") as file:
        file.truncate(1 << 33)
    assert "larger than 64 MiB" in optstate(*command, "huge", status=1)
    assert "larger than 4 MiB" in optstatec("huge", "-o", ".", status=1)


def test_an_ordinary_folder_lists_its_checkpoints():
    for name in ("b.pt", "a.ckpt", "notes.txt"):
        Path(name).touch()
    assert "2 checkpoints; name one: a.ckpt, b.pt" in optstate("inspect", ".", status=1)


def test_key_takes_the_paths_that_diff_prints():
    for name, value in (("a.pt", 1.0), ("b.pt", 2.0)):
        state = trained(lr=value)[1].state_dict()
        torch.save({"optim": state, "logs": [{"loss": torch.full([2], value)}]}, name)
    *lines, _ = optstate("diff", "a.pt", "b.pt", status=1).splitlines()
    assert len(lines) > 3
    for line in lines:
        assert "1 difference" in optstate(
            "diff", "a.pt", "b.pt", "--key", line.split(": ")[0], status=1
        )


def test_an_object_that_contains_itself_can_be_left_out():
    loop = argparse.Namespace()
    loop.itself = loop
    torch.save({"args": loop, "optim": trained()[1].state_dict()}, "in.pt")
    assert "--key" in optstate("convert", "in.pt", "out.pt", status=1)
    optstate("convert", "in.pt", "out.pt", "--key", "optim")
    assert "follows the rules of adamw" in optstate("verify", "out.pt")


def test_file_names_and_arguments_reach_the_terminal_as_text():
    name = "a\x1b[2J\n.pt"
    torch.save({"x": 1}, name)
    outputs = [
        optstate("inspect", name),
        optstate("verify", name),
        optstate("verify", "gone-" + name, status=1),
        optstate("diff", name, "gone-" + name, status=1),
        optstate("inspect", "b.pt", name, status=2),
        optstatec(name, status=1),
        optstatec("--" + name, status=2),
    ]
    assert all("a\\x1b[2J\\x0a.pt" in output and "\x1b" not in output for output in outputs)


def test_a_schema_s_name_and_lines_stay_text():
    schema = 'include "optstate.fbs";\ntable A (optimizer: "a") { group: G; }\n'
    Path("a\nint x;.fbs").write_text(schema + "/// \x1b[2J\ntable G { lr: double = 1; }\n")
    optstatec("a\nint x;.fbs")
    header = Path("a\nint x;.hpp").read_text()
    assert header.startswith("// Generated by optstatec from a\\x0aint x;.fbs.")
    assert "/// \\x1b[2J\n" in header
    assert "line break" in optstatec("a\nint x;.fbs", "--depfile", "a.d", status=1)
    Path("b.fbs").write_text(schema + "table G { lr\x1b[2J: double; }\n")
    assert "table G { lr\\x1b[2J: double; }" in optstatec("b.fbs", status=1)


def test_a_rename_is_trimmed_or_refused():
    torch.save({"a.w": torch.ones(1)}, "in.pt")
    for rule in ("a=b\r", " a = b ", "\ufeffa=b\u00a0"):
        optstate("convert", "in.pt", "out.pt", "--rename", rule)
        assert list(torch.load("out.pt")) == ["b.w"]
    for rule in ("a=b,c=d", "a=b,", "a='b'", "a=>b", "a=b\tc"):
        assert "--rename: '" in optstate("convert", "in.pt", "x.pt", "--rename", rule, status=2)


def test_a_pattern_at_any_depth_takes_the_last_of_many_matches():
    torch.save({"a." * 20_000 + "w": torch.ones(1)}, "in.pt")
    optstate("convert", "in.pt", "out.pt", "--rename", "**.a=**.b")
    assert list(torch.load("out.pt")) == ["a." * 19_999 + "b.w"]


@pytest.mark.skipif(
    "OPTSTATE_SANITIZE:STRING=address" in (BUILD / "CMakeCache.txt").read_text(),
    reason="ASan reserves terabytes",
)
def test_verify_finds_nan_in_a_file_larger_than_its_memory():
    tensors = {str(i): torch.ones(1 << 23) for i in range(16)}
    tensors["15"][-1] = float("nan")
    torch.save(tensors, "in.pt")
    limited = 'ulimit -d 450000; OMP_NUM_THREADS=1 "$0" verify in.pt --finite'
    found = run("bash", "-c", limited, BUILD / "bin/optstate", status=1)
    assert "15: has 1 NaN and 0 inf" in found


def test_a_file_that_cannot_be_read_is_not_called_invalid():
    assert "cannot verify absent.pt: " in optstate("verify", "absent.pt", status=1)


def test_an_unknown_command_is_named_beside_the_known_ones():
    assert "'hist' is not a command; give one of inspect, " in optstate("hist", "run", status=2)
    assert "It needs a command" in optstate(status=2)
