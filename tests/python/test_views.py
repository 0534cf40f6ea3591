"""A dict's tensors are replaced, unless they are really a model's."""

import gc
import itertools

import optstate
import pytest
import torch
from common import assert_same
from torch import nn


def holding(items, **others):
    checkpoint = optstate.Checkpoint().add("items", items)
    for name, entry in others.items():
        checkpoint.add(name, entry)
    return checkpoint


@pytest.mark.parametrize("view", [lambda p: p.detach(), lambda p: p.data, lambda p: p.detach().t()])
def test_a_view_of_a_weight_is_filled_whatever_the_collector_sees(view, monkeypatch):
    source, target = nn.Linear(2, 3), nn.Linear(2, 3)
    holding({"w": [view(source.weight)]}).save("run")
    monkeypatch.delattr(gc, "get_objects")
    monkeypatch.delattr(gc, "get_referrers")
    holding({"w": [view(target.weight)]}).load("run")
    assert_same(target.weight, source.weight)


def test_a_buffer_or_a_row_of_an_added_module_is_filled():
    def build():
        norm = nn.BatchNorm1d(4)
        norm.running_mean.normal_()
        norm.weight.data.normal_()
        return norm, holding({"mean": norm.running_mean, "w": norm.weight.detach()[1:]}, norm=norm)

    (source, saved), (target, loaded) = build(), build()
    saved.save("run")
    loaded.load_entry("run", "items")
    assert_same(target.running_mean, source.running_mean)
    assert_same(target.weight.detach()[1:], source.weight.detach()[1:])


def test_a_batch_of_a_dataset_is_replaced_and_the_dataset_stays():
    data = torch.arange(12.0)
    holding({"batch": data[:3], "whole": data[:3].clone()}).save("run")
    own, in_use = torch.zeros(3), data[6:9]
    items = {"batch": data[3:6], "whole": own}
    holding(items).load("run")
    assert_same(items, {"batch": torch.arange(3.0), "whole": torch.arange(3.0)})
    assert_same([data, own, in_use], [torch.arange(12.0), torch.zeros(3), torch.arange(6.0, 9)])


def test_a_part_of_a_tensor_that_no_entry_holds_is_refused():
    source, target = nn.Linear(2, 3), nn.Linear(2, 3)
    holding({"row": source.weight.detach()[0]}).save("run")
    holding({"row": source.weight.detach()[0]}).load("run")
    with pytest.raises(optstate.Error, match="row: is part of a tensor that no entry holds"):
        holding({"row": target.weight.detach()[0]}).load("run")


def test_a_view_of_a_weight_of_another_shape_is_refused():
    source, target = nn.Linear(2, 3), nn.Linear(2, 4)
    holding({"w": source.weight.detach()}).save("run")
    with pytest.raises(optstate.Error, match=r"w: shares its memory .* float32\[3, 2\]"):
        holding({"w": target.weight.detach()}).load("run")


LARGE = (512, 256)


def large(value):
    return torch.full(LARGE, float(value))


def test_large_tensors_that_only_the_dict_holds_keep_their_memory():
    def build(first):
        return {
            "a": large(first),
            "in": [({"b": large(first + 1)},)],
            "small": torch.ones(2) * first,
        }

    def addresses():
        return items["a"].data_ptr(), items["in"][0][0]["b"].data_ptr()

    holding(build(1)).save("run")
    items = build(5)
    before = addresses()
    holding(items).load("run")
    assert_same(items, build(1))
    assert addresses() == before
    holding(items).load("run", mode="direct")
    assert_same(items, build(1))
    assert addresses()[0] != before[0]


def through_a_graph(items):
    weight = torch.ones(LARGE, requires_grad=True)
    loss = (weight * items["in"][0]).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def through_numpy(items):
    array = large(5).numpy().copy()
    items["in"][0] = torch.from_numpy(array)
    return lambda: torch.from_numpy(array)


def through_shared_memory(items):
    other = torch.UntypedStorage._new_shared_fd_cpu(
        *items["in"][0].share_memory_().untyped_storage()._share_fd_cpu_()
    )
    return lambda: torch.empty(0).set_(other).view(LARGE)


@pytest.mark.parametrize(
    "watch",
    [
        lambda items: lambda kept=items["in"][0]: kept,
        lambda items: lambda kept=items["in"]: kept[0],
        lambda items: lambda kept=dict(items): kept["in"][0],
        through_a_graph,
        through_numpy,
        through_shared_memory,
    ],
)
def test_a_large_tensor_that_can_be_seen_from_elsewhere_is_replaced(watch):
    holding({"in": [large(1)]}).save("run")
    items = {"in": [large(5)]}
    old = watch(items)
    holding(items).load("run")
    assert_same([items, old()], [{"in": [large(1)]}, large(5)])


def test_large_tensors_take_the_saved_shape_dtype_order_and_ties():
    tied = large(1)
    saved = {"a": tied, "b": tied, "shape": large(2)[:300], "dtype": large(3).int()}
    saved |= {"order": torch.rand(LARGE[::-1]).t(), "array": large(4).numpy()}
    holding(saved).save("run")
    items = {key: large(9) for key in saved}
    holding(items).load("run")
    assert (items.pop("array") == saved.pop("array")).all()
    assert_same(items, saved)
    assert items["order"].stride() == saved["order"].stride()
    for first, second in itertools.combinations(items, 2):
        assert (items[first] is items[second]) == ((first, second) == ("a", "b"))


def test_a_refused_load_leaves_a_dicts_large_tensors_and_a_reader_gets_the_new_ones():
    class Reader:
        def __init__(self, items, refuses=False):
            self.look, self.refuses = lambda: items["a"].mean().item(), refuses

        def state_dict(self):
            return {"n": 1}

        def load_state_dict(self, state):
            seen.append(self.look())
            if self.refuses and len(seen) < 3:
                raise ValueError("no")

    source, items, seen = {"a": large(1)}, {"a": large(5)}, []
    holding(source, reader=Reader(source)).save("run")
    with pytest.raises(optstate.Error, match="refused its state"):
        holding(items, reader=Reader(items, refuses=True)).load("run")
    assert_same(items, {"a": large(5)})
    holding(items, reader=Reader(items)).load("run")
    assert seen[-1] == 1
