"""Tensors of one entry that were views of each other are so again after a load."""

import random

import optstate
import pytest
import torch
from common import assert_same


def with_views(seed, size=12):
    flat = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    grid = flat.view(-1, 4)
    parts = {0: grid[1], 1: (grid[:, 2], grid.t()), 2: flat[5]}
    return {"head": flat[:3], "flat": flat, "parts": parts, "bits": flat[4:].view(torch.int16)}


def step(items):
    items["head"].mul_(2)
    items["parts"][0].add_(1)
    items["parts"][1][0].sub_(items["parts"][2].clone())
    items["flat"].mul_(0.5)


def assert_goes_on_alike(resumed, unbroken):
    step(resumed)
    step(unbroken)
    assert resumed.keys() == unbroken.keys()
    for key in unbroken:
        assert_same(resumed[key], unbroken[key])


@pytest.mark.parametrize("name", ["a.optstate", "a.pt", "a.safetensors"])
@pytest.mark.parametrize("live", ["empty", "with views", "apart"])
@pytest.mark.parametrize("size", [12, 1 << 17])
def test_a_write_through_a_view_reaches_its_base_after_a_resume(name, live, size):
    unbroken = with_views(0, size)
    optstate.Checkpoint(items=unbroken).save_async(name).wait()
    fresh = {"empty": {}, "with views": with_views(1, size), "apart": {"flat": torch.zeros(size)}}
    optstate.Checkpoint(items=fresh[live]).load(name)
    assert_goes_on_alike(fresh[live], unbroken)


@pytest.mark.parametrize("format", ["optstate", "dcp"])
def test_views_survive_a_sharded_save(format, ranks):
    unbroken, resumed = with_views(0), with_views(1)
    optstate.Checkpoint(items=unbroken).save("run", ranks=ranks, format=format)
    optstate.Checkpoint(items=resumed).load("run", ranks=ranks)
    assert_goes_on_alike(resumed, unbroken)


def test_views_in_a_file_of_torch_save_stay_views():
    unbroken, resumed = with_views(0), {}
    del unbroken["bits"]  # It cannot save two dtypes in one storage.
    torch.save({"items": unbroken}, "a.pt")
    optstate.Checkpoint(items=resumed).load("a.pt")
    assert_goes_on_alike(resumed, unbroken)


def test_an_object_that_keeps_the_tensors_it_is_given_gets_views():
    class Keeper:
        def __init__(self, seed):
            self.items = with_views(seed)

        def state_dict(self):
            return self.items

        def load_state_dict(self, state):
            self.items = state

    unbroken, resumed = Keeper(0), Keeper(1)
    optstate.Checkpoint(keeper=unbroken).save("run")
    optstate.Checkpoint(keeper=resumed).load("run")
    assert_goes_on_alike(resumed.items, unbroken.items)


def test_tensors_that_were_apart_stay_apart_though_they_are_equal():
    optstate.Checkpoint(items={"now": torch.ones(4), "before": torch.ones(2)}).save("run")
    items = {"now": torch.zeros(4)}
    items["before"] = items["now"][:2]
    optstate.Checkpoint(items=items).load("run")
    items["now"] += 1
    assert items["before"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("place", "follows"),
    [
        (("/flat", 4, [1]), True),
        (("/flat", 0, [1]), False),
        (("/flat", 5, [1]), False),
        (("/flat", 40, [1]), False),
        (("/flat", -4, [1]), False),
        (("/flat", 4, []), False),
        (("/view", 0, [1]), False),
        (("/other", 4, [1]), False),
    ],
)
def test_a_record_changes_no_value_and_counts_only_if_it_fits(place, follows):
    items = {"flat": torch.arange(4.0), "view": torch.tensor([1.0, 2.0])}
    torch.save({"items": items | {"optstate_views": {"/view": place}}}, "a.pt")
    loaded = {}
    optstate.Checkpoint(items=loaded).load("a.pt")
    loaded["flat"] += 1
    assert loaded["view"].tolist() == ([2, 3] if follows else [1, 2])


def test_a_record_that_is_cut_short_is_refused():
    torch.save({"items": {"v": torch.ones(1), "optstate_views": {"v": ("flat",)}}}, "a.pt")
    with pytest.raises(optstate.Error, match=r"(?s)a\.pt.*optstate_views has no base.* for v"):
        optstate.Checkpoint(items={}).load("a.pt")


def test_a_reader_sees_only_the_dict_s_own_keys():
    optstate.Checkpoint(items=with_views(0)).save("run")
    assert optstate.read("run")["items"].keys() == with_views(0).keys()


@pytest.mark.parametrize("seed", range(10))
def test_random_views_follow_their_bases(seed):
    draw = random.Random(seed)
    bases = [torch.randn(4, 6), torch.randn(6, 4).t(), torch.randn(9, 6)[2:6]]
    tensors = list(bases)
    for _ in range(12):
        rows, columns = (slice(draw.randrange(4), None, draw.randint(1, 3)) for _ in range(2))
        view = draw.choice(bases)[rows, columns]
        tensors.append(draw.choice([view, view.t(), view[0], view[:1].expand(3, -1)]))
    unbroken = {f"t{i}": tensors[i] for i in draw.sample(range(len(tensors)), len(tensors))}
    optstate.Checkpoint(items=unbroken).save("run")
    resumed = {}
    optstate.Checkpoint(items=resumed).load("run")
    for i in range(len(bases)):
        resumed[f"t{i}"] += i + 1
        unbroken[f"t{i}"] += i + 1
    assert all(torch.equal(resumed[key], unbroken[key]) for key in unbroken)


@pytest.mark.parametrize("part", ["detach", "data", "complex"])
def test_a_part_that_is_no_view_to_autograd_still_follows_its_base(part):
    def made(start):
        flat = torch.arange(start, start + 8.0)
        if part == "complex":
            return {"flat": flat, "part": torch.view_as_complex(flat[2:6].view(2, 2))}
        return {"flat": flat, "part": (flat.detach() if part == "detach" else flat.data)[2:6]}

    optstate.Checkpoint(items=made(0)).save("run")
    resumed = made(100)
    optstate.Checkpoint(items=resumed).load("run")
    resumed["part"] *= 2
    assert resumed["flat"].tolist() == [0, 1, 4, 6, 8, 10, 6, 7]


class FlatMomentum(torch.optim.Optimizer):
    """Decays all its momenta at once, through the buffer that they are views of."""

    def __init__(self, params, home):
        super().__init__(params, {"lr": 0.1})
        self.home = home
        self.flat = self.zeros() if home == "early attribute" else None

    def zeros(self):
        params = self.param_groups[0]["params"]
        return params[0].new_zeros(sum(p.numel() for p in params))

    def step(self):
        group = self.param_groups[0]
        params = group["params"]
        if self.home.endswith("attribute"):
            flat = self.flat = self.zeros() if self.flat is None else self.flat
        else:
            holder = {"group": group, "state": self.state, "first": self.state[params[0]]}
            flat = holder[self.home].setdefault("flat", self.zeros())
        flat.mul_(0.9)
        for p, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
            self.state[p].setdefault("momentum", part.view_as(p))
            p.data.sub_(self.state[p]["momentum"].add_(p.grad), alpha=0.1)


def flat_run(home, steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return train({"model": model, "optimizer": FlatMomentum(model.parameters(), home)}, steps)


def train(run, steps):
    for _ in range(steps):
        run["model"](torch.ones(3)).square().sum().backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
    return run


@pytest.mark.parametrize("home", ["group", "state", "first", "attribute", "early attribute"])
@pytest.mark.parametrize("name", ["a.optstate", "a.pt", "a.safetensors"])
@pytest.mark.parametrize("mode", ["automatic", "direct", "in_place", "map"])
@pytest.mark.parametrize("live_steps", [0, 1])
def test_an_optimizer_with_a_flat_buffer_resumes_exactly(home, name, mode, live_steps):
    optstate.Checkpoint(**flat_run(home, 3)).save(name)
    resumed = flat_run(home, live_steps)
    optstate.Checkpoint(**resumed).load(name, mode=mode)
    assert_same(train(resumed, 3)["model"].state_dict(), flat_run(home, 6)["model"].state_dict())


@pytest.mark.parametrize("home", ["group", "state", "first"])
@pytest.mark.parametrize("writer", ["optstate", "dcp", "torch"])
@pytest.mark.filterwarnings("ignore:.*no global random generators")
def test_an_optimizer_s_views_survive_a_sharded_save_and_torch_save(home, writer, ranks):
    saved, resumed = flat_run(home, 3), flat_run(home, 0)
    if writer == "torch":
        torch.save({name: each.state_dict() for name, each in saved.items()}, "run")
    else:
        optstate.Checkpoint(**saved).save("run", ranks=ranks, format=writer)
    optstate.Checkpoint(**resumed).load("run", ranks=ranks, by_position=writer == "torch")
    assert_same(train(resumed, 3)["model"].state_dict(), train(saved, 3)["model"].state_dict())


@pytest.mark.parametrize("home", ["group", "first"])
def test_live_views_stay_views_where_the_file_has_no_record_of_them(home):
    optstate.Checkpoint(**flat_run(home, 3)).save("run")
    optstate.write("apart.pt", optstate.read("run"))
    resumed = flat_run(home, 1)
    optstate.Checkpoint(**resumed).load("apart.pt")
    assert_same(train(resumed, 3)["model"].state_dict(), flat_run(home, 6)["model"].state_dict())
