"""A dict's tensors are replaced, unless they are really a model's."""

import gc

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
