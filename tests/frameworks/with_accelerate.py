"""attach() with the ways in which people call an Accelerator. ./dev frameworks runs it."""

import json
import os
import shutil
import time
import zlib
from pathlib import Path

import accelerate
import optstate
import pytest
import torch
from common import assert_same
from processes import alone, on_ranks, with_warnings
from runs import Accelerate, copying_every_state, flip_a_bit, outcome


def started(steps=1, **options):
    run = Accelerate(**options)
    run.prepare(automatic=False)
    for _ in range(steps):
        run.step()
    return run


def loaded(folder, **options):
    run = started(0, resume=True, **options)
    run.accelerator.load_state(folder)
    return run.outcome(), run.progress.step, torch.get_rng_state()


def saved(run, folder, **options):
    assert run.accelerator.save_state(folder, **options) == Path(folder)
    return run.outcome(), run.progress.step, torch.get_rng_state()


def test_a_kill_while_a_folder_is_replaced_leaves_the_old_checkpoint_or_the_new():
    def save_twice():
        run = started(after_step=copying_every_state("run", first_step=2))
        old = saved(run, "run/latest")
        Path("run/latest/notes.txt").write_text("mine")
        run.step()
        return {1: old, 2: saved(run, "run/latest", safe_serialization=False)}

    by_step, steps = alone(save_twice), []
    for moment in sorted(Path("moments").iterdir()):
        found = alone(lambda moment=moment: loaded(f"{moment}/latest"))
        assert_same(found, by_step[found[1]])
        assert (moment / "latest/notes.txt").read_text() == "mine"
        steps.append(found[1])
    assert steps == sorted(steps) and steps.count(1) > 2
    assert_same(alone(lambda: loaded("run/latest")), by_step[2])
    assert not list(Path("run").rglob("*.safetensors"))


def test_a_load_finishes_a_replacement_that_was_killed_between_its_renames():
    def save_both():
        run = started()
        saved(run, "state")
        run.step()
        return saved(run, "new", safe_serialization=False)

    expected = alone(save_both)
    names = sorted(set(os.listdir("new")) - {"optstate.json"})
    for count in (0, 2, len(names)):
        folder = shutil.copytree("state", Path(f"moved-{count}"))
        ready = shutil.copytree("new", folder / "_optstate-ready")
        for name in names[:count]:
            (ready / name).replace(folder / name)
        for found in on_ranks(2, with_warnings(lambda folder=folder: loaded(folder)[:2])):
            assert_same(found[0], expected[:2])
        assert sorted(os.listdir(folder)) == sorted(os.listdir("new"))


def test_the_list_has_each_file_s_size_and_the_crc_of_each_32_mib():
    data = os.urandom((32 << 20) + 700_001)

    def save():
        run = started()
        run.accelerator.register_save_state_pre_hook(
            lambda _, __, folder: [Path(folder, n).write_bytes(d) for n, d in extras.items()]
        )
        saved(run, "state")

    extras = {"large": data, "empty é": b""}
    alone(save)
    listed = json.loads(Path("state/optstate.json").read_text())
    crcs = [zlib.crc32(data[: 32 << 20]), zlib.crc32(data[32 << 20 :])]
    assert listed["version"] == 1
    assert listed["files"]["large"] == {"bytes": len(data), "crc32": crcs}
    assert listed["files"]["empty é"] == {"bytes": 0, "crc32": []}
    assert listed["files"]["optimizer.bin"] == {"bytes": os.path.getsize("state/optimizer.bin")}


def test_going_back_in_a_live_run_fills_its_tensors_in_place():
    def go_back():
        run = started()
        expected = saved(run, "state")[0]
        run.step()
        state = run.prepared[1].state[run.model.lm_head.weight]
        moment = state["exp_avg"]
        run.accelerator.load_state("state")
        assert_same(run.outcome(), expected)
        assert run.prepared[1].state[run.model.lm_head.weight]["exp_avg"] is moment
        assert "optimizer.bin" not in Path("/proc/self/maps").read_text()

    alone(go_back)


def test_the_main_process_may_save_alone():
    def save():
        run = started()
        if run.accelerator.is_main_process:
            saved(run, "first")
            start = time.monotonic()
            result = saved(run, "second")
            assert time.monotonic() - start < 10  # It has learnt not to wait.
            return result

    expected, _ = on_ranks(2, save)
    (found, none), (_, warnings) = on_ranks(2, with_warnings(lambda: loaded("second")))
    assert_same(found, expected)
    assert (none, warnings) == ([], ["optstate: second has no random state for rank 1"])


@pytest.mark.parametrize("is_late", [False, True])
def test_every_rank_s_files_are_there_when_its_save_returns(is_late):
    def save():
        run = started()
        while is_late and not run.accelerator.is_main_process and not Path("state").exists():
            time.sleep(0.01)
        result = saved(run, "state")
        assert Path(f"state/random_states_{run.accelerator.process_index}.pkl").exists()
        return result

    expected = on_ranks(2, save)
    listed = json.loads(Path("state/optstate.json").read_text())["files"]
    assert ("random_states_1.pkl" in listed) != is_late
    assert_same(on_ranks(2, lambda: loaded("state")), expected)


def test_each_node_saves_a_whole_checkpoint_on_its_own_disk():
    def on_own_node(action):
        def run():
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
            os.makedirs(os.environ["RANK"], exist_ok=True)
            os.chdir(os.environ["RANK"])
            return action()

        return on_ranks(2, run)

    expected = on_own_node(lambda: saved(started(options={"save_on_each_node": True}), "state"))
    assert_same(on_own_node(lambda: loaded("state")), expected)


def test_a_save_that_fails_on_the_main_process_fails_everywhere_and_leaves_nothing():
    def save():
        def fail(*_):
            if accelerator.is_main_process:
                raise OSError("the disk is full")

        accelerator = started().accelerator
        accelerator.register_save_state_pre_hook(fail)
        with pytest.raises((OSError, optstate.Error)) as raised:
            accelerator.save_state("state")
        return str(raised.value)

    assert on_ranks(2, save) == ["the disk is full", "cannot save state: it failed on rank 0"]
    assert not os.listdir()


def test_hooks_save_and_load_the_model_and_their_files_are_checked():
    def save_hook(models, weights, folder):
        weights.clear()
        models[0].save_pretrained(Path(folder, "gpt2"))

    def load_hook(models, folder):
        model = models.pop()
        found = type(model).from_pretrained(Path(folder, "gpt2"), use_kernels=False)
        model.load_state_dict(found.state_dict())

    def save():
        run = started()
        run.accelerator.register_save_state_pre_hook(save_hook)
        saved(run, "state")
        run.step()
        return saved(run, "state")[0]

    def load():
        run = started(0)
        run.accelerator.register_load_state_pre_hook(load_hook)
        run.accelerator.load_state("state")
        return run.outcome()

    expected = alone(save)
    assert_same(alone(load), expected)
    flip_a_bit("state/gpt2/model.safetensors")
    with pytest.raises(optstate.Error, match="gpt2/model.safetensors: is damaged"):
        alone(load)


def test_an_optimizer_that_does_not_fit_is_refused_before_anything_changes():
    def load():
        run = started(optimizer=lambda params: torch.optim.AdamW(params[1:]))
        before = run.outcome()
        with pytest.raises(optstate.Error, match="transformer.wte.weight"):
            run.accelerator.load_state("state")
        assert_same(run.outcome(), before)

    alone(lambda: saved(started(2), "state"))
    alone(load)


def test_several_models_and_parameters_of_no_model_resume():
    def build():
        accelerator = optstate.attach(accelerate.Accelerator(cpu=True))
        models = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(3))
        optimizers = [
            torch.optim.Adam(models[:2].parameters()),
            torch.optim.Adam(models[2].parameters()),
        ]
        accelerator.prepare(models[0], models[1], *optimizers)
        torch.nn.Sequential(*models)(torch.randn(2)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        return accelerator, lambda: [outcome(models, each)["state"] for each in optimizers]

    def save_and_load():
        accelerator, expected = build()
        accelerator.save_state("state")
        accelerator, found = build()
        accelerator.load_state("state")
        assert_same(found(), expected())

    _, warnings = alone(with_warnings(save_and_load))
    assert len(warnings) == 1 and "optimizer_1.bin: 2 parameters are in no model" in warnings[0]


def test_automatic_names_never_replace_a_checkpoint_that_is_to_be_kept():
    def save():
        accelerator = Accelerate().prepare()
        accelerator.project_configuration.total_limit = 2
        with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
            accelerator.load_state()
        accelerator.project_configuration.iteration = 8
        for _ in range(3):
            accelerator.save_state()
        accelerator.project_configuration.iteration = 10
        accelerator.save_state()

    with pytest.raises(ValueError, match="checkpoint_10 already exists"):
        alone(save)
    assert sorted(os.listdir("run/checkpoints")) == ["checkpoint_10", "checkpoint_9"]


def test_urls_are_refused():
    with pytest.raises(optstate.Error, match="output_dir can only be a local folder"):
        alone(lambda: saved(started(0), "memory://state"))
    with pytest.raises(optstate.Error, match="storage_options are for URLs"):
        alone(lambda: optstate.attach(accelerate.Accelerator(cpu=True), storage_options={"a": 1}))
    assert not os.listdir()


@pytest.mark.parametrize("kind", ["DEEPSPEED", "MEGATRON_LM", "XLA"])
def test_a_strategy_that_shards_is_refused_at_attach(kind):
    def attach():
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.state.distributed_type = accelerate.DistributedType(kind)  # None runs on a CPU.
        optstate.attach(accelerator)

    with pytest.raises(optstate.Error, match=f"{kind} is not supported"):
        alone(attach)
