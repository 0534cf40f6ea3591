"""optstate average, against a mean that PyTorch takes in double precision."""

from pathlib import Path

import optstate
import pytest
import torch
from conftest import optstate as command


def weights(seed):
    torch.manual_seed(seed)
    tied = torch.randn(7, 3)
    return {
        "large": torch.randn(700, 801),
        "columns": torch.randn(600, 500).T if seed else torch.randn(500, 600),
        "half": torch.randn(1001).half() * 1e4,  # Their sum would overflow.
        "brain": torch.randn(33, 5).bfloat16(),
        "double": torch.randint(-999, 999, (9,)).double(),
        "complex": torch.randn(5, dtype=torch.cfloat),
        "scalar": torch.randn(()),
        "empty": torch.zeros(0, 2),
        "in": tied,
        "out": tied,
        "mask": torch.arange(6) > 2,
        "causal": torch.tensor([0, -torch.inf]),
        "batches": torch.tensor(seed),
    }


def mean_of(tensors):
    wide = torch.cdouble if tensors[0].is_complex() else torch.double
    total = sum(tensor.to(wide) for tensor in tensors)
    mean = torch.view_as_complex(torch.view_as_real(total) / 3) if wide.is_complex else total / 3
    return mean.to(tensors[0].dtype)


@pytest.mark.parametrize("out", ["mean.optstate", "mean.pt", "mean.safetensors"])
def test_the_mean_is_rounded_once_whatever_the_formats(out):
    inputs = [weights(seed) for seed in range(3)]
    optstate.write("a.optstate", {"model": inputs[0], "step": 1}, compress=True)
    torch.save({"model": inputs[1]}, "b.pt")
    optstate.write("c.optstate", {"model": inputs[2], "other": {"w": torch.ones(2)}})
    said = command("average", "a.optstate", "b.pt", "c.optstate", "-o", out, "--key", "model")
    assert "those of c.optstate: batches" in said
    found = optstate.read(out)
    assert found.keys() == inputs[0].keys()
    assert found.pop("batches") == 2
    assert found.pop("mask").equal(inputs[0]["mask"])
    for name, tensor in found.items():
        assert tensor.equal(mean_of([each[name] for each in inputs])), name
    assert found["in"].data_ptr() == found["out"].data_ptr() or out.endswith("safetensors")


def test_a_run_s_average_loads_into_its_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seen = []
    for step in range(3):
        model(torch.randn(4, 3)).abs().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(model[0].weight.detach().clone())
        optstate.Checkpoint(model=model, optimizer=optimizer).save(f"{step}.optstate")
    command("average", *sorted(Path().glob("?.optstate")), "-o", "mean.optstate")
    optstate.Checkpoint(model=model).load("mean.optstate")
    assert model[0].weight.equal(mean_of(seen))
    command("average", *sorted(Path().glob("?.optstate")), "-o", "mean.pt", "--key", "model")
    model.load_state_dict(torch.load("mean.pt"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra": torch.ones(2)}, "extra: is not in a.pt"),
        ({"large": None}, "large: is missing, but a.pt has it"),
        ({"in": torch.ones(3, 7)}, "in: is float32[3, 7], but float32[7, 3] in a.pt"),
        ({"brain": torch.ones(33, 5)}, "brain: is float32[33, 5], but bfloat16[33, 5]"),
        ({"scalar": torch.tensor(torch.nan)}, "scalar: is not finite in b.pt"),
        ({"scalar": torch.tensor(torch.inf)}, "scalar: is not finite in b.pt"),
        ({"mask": torch.arange(6) > 3}, "mask: differs in b.pt, and bool values have no mean"),
    ],
)
def test_inputs_that_differ_are_refused_and_the_old_output_stays(change, cause):
    torch.save(weights(0), "a.pt")
    torch.save({k: v for k, v in (weights(1) | change).items() if v is not None}, "b.pt")
    Path("mean.pt").write_text("old")
    assert cause in command("average", "a.pt", "b.pt", "-o", "mean.pt", status=1)
    assert Path("mean.pt").read_text() == "old"
    assert len(list(Path().iterdir())) == 3


@pytest.mark.parametrize("elements", [3000, 1_000_000])
@pytest.mark.parametrize("extension", [".optstate", ".pt"])
@pytest.mark.parametrize("arguments", [["average", "-o", "mean.pt"], ["diff"]])
def test_a_damaged_input_is_named_with_its_tensor(arguments, extension, elements):
    names = ["a" + extension, "b" + extension]
    for name in names:
        optstate.write(name, {"w": torch.full((elements,), 3.0)})
    data = bytearray(Path(names[1]).read_bytes())
    data[data.rindex(b"\0\0@@" * 100)] ^= 1
    Path(names[1]).write_bytes(data)
    said = command(*arguments, *names, status=1)
    assert f"w: in {names[1]}, " in said and "is damaged" in said
    assert not Path("mean.pt").exists()


def test_weights_inside_an_entry_are_pointed_to_and_never_merely_copied():
    for seed, name in enumerate(("a.pt", "b.pt")):
        torch.save({"app": {"model": weights(seed), "epoch": 1}}, name)
    assert "--key: app.model" in command("average", "a.pt", "b.pt", "-o", "m.pt", status=1)
    said = command("average", "a.pt", "b.pt", "-o", "m.pt", "--key", "app", status=1)
    assert "model: holds tensors of its own" in said


def test_a_checkpoint_that_its_run_gave_up_is_refused():
    checkpoint = optstate.Checkpoint(model={"w": torch.ones(2)})
    with optstate.CheckpointDirectory("run") as directory:
        for step in (1, 3):
            directory.save(step, checkpoint)
        directory.resume(checkpoint, step=1)
        directory.save(2, checkpoint)
    *kept, given_up = sorted(Path("run").glob("step-*.optstate"))
    assert "set it aside" in command("average", *kept, given_up, "-o", "m.pt", status=1)
    command("average", *kept, "-o", "m.pt")


def test_an_input_is_never_overwritten_and_one_is_too_few():
    for name in ("a.pt", "b.pt"):
        torch.save(weights(0), name)
    assert "one of the inputs" in command("average", "a.pt", "b.pt", "-o", "./b.pt", status=1)
    command("average", "a.pt", "-o", "mean.pt", status=2)
    assert "must end in" in command("average", "a.pt", "b.pt", "-o", "mean", status=2)


def test_a_note_about_every_input_is_printed_once():
    for name in ("a.pt", "b.pt"):
        torch.save({"model": {"w": torch.ones(2)}, "step": 1}, name)
    assert command("average", "a.pt", "b.pt", "-o", "mean.pt") == "note: only model is used\n"


def test_all_inputs_that_spoil_a_weight_are_named_at_once():
    for name, last in zip("abcd", [1.0, torch.nan, 2.0, torch.nan], strict=True):
        torch.save({"w": torch.tensor([-torch.inf, last])}, f"{name}.pt")
    said = command("average", "a.pt", "b.pt", "c.pt", "d.pt", "-o", "mean.pt", status=1)
    assert "w: is not finite in b.pt, d.pt; leave those out" in said


def test_weights_beside_a_counter_are_averaged_or_pointed_to():
    for number, name in enumerate("ab"):
        state = {"w": torch.full((2,), 2.0 * number), "epoch": number}
        torch.save(state, f"{name}.pt")
        torch.save({"model": state}, f"inner-{name}.pt")
    command("average", "a.pt", "b.pt", "-o", "mean.pt")
    assert torch.load("mean.pt")["w"].tolist() == [1, 1]
    assert "--key: model" in command("average", "inner-a.pt", "inner-b.pt", "-o", "m.pt", status=1)
