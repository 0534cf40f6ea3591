"""attach() when the user has changed something, and when a run holds what only pickle can store."""

import ast
import os
import re
from functools import partial
from pathlib import Path

import accelerate
import optstate
import peft
import pytest
import torch
import transformers
from common import assert_same
from optstate._frameworks import private_names
from processes import alone, on_ranks, with_warnings
from runs import Accelerate, HuggingFace, Lightning, Module, interrupt, tiny_gpt2, unbroken

each = pytest.mark.parametrize("cls", [Lightning, HuggingFace, Accelerate])


def rename_the_last_norm(model):
    body = model.transformer
    body._modules = {"last_norm" if k == "ln_f" else k: v for k, v in body._modules.items()}
    vars(body)["ln_f"] = body.last_norm


@each
def test_a_renamed_layer_resumes_exactly_with_a_rule_and_is_refused_without(cls):
    interrupt(cls)
    renamed = partial(cls, resume=True, edit_model=rename_the_last_norm)
    with pytest.raises((optstate.Error, RuntimeError), match="ln_f|last_norm"):
        alone(renamed())
    options = {"renames": [optstate.Rename.pattern("**.ln_f", "**.last_norm")]}
    found = alone(renamed(load_options=options))
    for part in ("weights", "state"):
        found[part] = {k.replace("last_norm", "ln_f"): v for k, v in found[part].items()}
    assert_same([found], unbroken(cls))


@each
def test_a_new_layer_needs_allow_missing(cls):
    def grow(model):
        model.extra = torch.nn.Linear(1, 1)

    interrupt(cls)
    found = alone(cls(resume=True, edit_model=grow, load_options={"allow_missing": True}))
    weights = {name: x for name, x in found["weights"].items() if "extra" not in name}
    assert_same(weights, unbroken(cls)[0]["weights"])


@each
def test_a_skipped_optimizer_starts_afresh(cls):
    interrupt(cls)
    found = alone(cls(resume=True, load_options={"skip": ["optimizer"]}))
    assert {state["step"].item() for state in found["state"].values()} == {2}


@each
def test_a_buffer_that_is_not_saved_and_differs_is_refused_unless_it_is_allowed(cls):
    def with_base(base):
        return lambda model: model.register_buffer("rope", torch.full([4], base), persistent=False)

    interrupt(cls, edit_model=with_base(1))
    with pytest.raises(optstate.Error, match="rope") as raised:
        alone(cls(resume=True, edit_model=with_base(2)))
    allowed = {"allow_changes": re.findall(r'"(model/[\w.]+)"', raised.value.hint)}
    found = alone(cls(resume=True, edit_model=with_base(2), load_options=allowed))
    assert_same([found], unbroken(cls))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rename": []}, TypeError, "takes no option rename"),
        ({"dry_run": True}, TypeError, "takes no option dry_run"),
        ({"skip": "optimizer"}, ValueError, "expected a list"),
        ({"renames": ["a"]}, TypeError, "expected Rename"),
    ],
)
def test_a_bad_option_is_refused_at_attach(options, error, message):
    with pytest.raises(error, match=message):
        alone(lambda: optstate.attach(accelerate.Accelerator(cpu=True), **options))


def faster(params):
    return torch.optim.AdamW(params, lr=0.5)


@pytest.mark.parametrize(
    ("cls", "changes", "message"),
    [
        (Lightning, {"optimizer": faster}, r"lr was 0.01 and is now 0.5; the saved values win"),
        (Accelerate, {"optimizer": faster}, r"lr was 0.01 and is now 0.5; the saved values win"),
        (HuggingFace, {"options": {"learning_rate": 0.5}}, r"0.5; the saved values win"),
        (HuggingFace, {"options": {"lr_scheduler_type": "cosine"}}, "cosine.*the new values win"),
        (
            HuggingFace,
            {"options": {"gradient_accumulation_steps": 1}},
            "was 2 and is now 1; the new",
        ),
        (Lightning, {"options": {"accumulate_grad_batches": 1}}, "was 2 and is now 1; the new"),
    ],
)
def test_a_changed_setting_gets_a_warning_that_says_which_value_won(cls, changes, message):
    interrupt(cls)
    found, warnings = alone(with_warnings(cls(resume=True, **changes)))
    assert len(warnings) == 1 and re.search(message, warnings[0])
    is_as_before = all(map(torch.equal, *(x["weights"].values() for x in (found, *unbroken(cls)))))
    assert is_as_before == ("saved" in message)


def test_another_lora_alpha_gets_a_warning():
    def adapted(alpha):
        return peft.get_peft_model(
            tiny_gpt2(), peft.LoraConfig(lora_alpha=alpha, fan_in_fan_out=True)
        )

    interrupt(lambda **options: lambda: HuggingFace(**options)(adapted(8)))
    _, warnings = alone(with_warnings(lambda: HuggingFace(resume=True)(adapted(32))))
    assert len(warnings) == 1 and "lora_alpha was 8 and is now 32; the new" in warnings[0]


@pytest.mark.parametrize("cls", [HuggingFace, Accelerate])
def test_another_number_of_processes_gets_a_warning(cls):
    interrupt(cls, 2)
    _, warnings = alone(with_warnings(cls(resume=True)))
    assert len(warnings) == 1 and "the number of processes was 2 and is now 1" in warnings[0]


class Projector:
    def __init__(self):
        self.scale = 1 + torch.rand(()).item()


class Projected(torch.optim.Optimizer):
    """As GaLore does, it keeps an object in its state."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            if not state:
                state["projector"] = Projector()
            param -= self.param_groups[0]["lr"] * state["projector"].scale * param.grad
        return loss


def test_an_object_in_an_optimizer_s_state_is_saved_and_resumes_by_name_if_it_is_trusted():
    def fit(fitting, **options):
        return with_warnings(
            lambda: Lightning(optimizer=Projected, **options)(**fitting)["weights"]
        )

    expected, _ = alone(fit({}, folder="unbroken", attach=False))
    _, warnings = alone(fit({}, options={"max_epochs": 2}))
    assert "saved as stock code saves it" in warnings[0] and "Projector" in warnings[0]
    with pytest.raises(optstate.Error, match="pass weights_only=False"):
        alone(fit({}, resume=True))
    assert_same(alone(fit({"weights_only": False}, resume=True, reordered=True))[0], expected)


def test_such_an_object_loads_under_the_switches_of_accelerate_and_the_trainer():
    def with_accelerate():
        run = Accelerate(optimizer=Projected)
        accelerator = run.prepare()
        run.step()
        accelerator.save_state()
        state = run.prepared[1].state[run.model.lm_head.weight]
        saved, state["projector"].scale = state["projector"].scale, 0
        with pytest.raises(optstate.Error, match="load_kwargs"):
            accelerator.load_state()
        accelerator.load_state(load_kwargs={"weights_only": False})
        assert run.prepared[1].state[run.model.lm_head.weight]["projector"].scale == saved

    class Projecting(transformers.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = Projected(self.model.parameters())

    def with_the_trainer(resume):
        torch.serialization.add_safe_globals([Projector] if resume else [])
        run = HuggingFace("trainer", resume=resume, options={"save_total_limit": None})
        return run(cls=Projecting)["weights"]

    alone(with_warnings(with_accelerate))
    expected, _ = alone(with_warnings(lambda: with_the_trainer(False)))
    assert_same(alone(with_warnings(lambda: with_the_trainer("trainer/checkpoint-4")))[0], expected)


def test_a_state_that_breaks_its_schema_is_saved_and_loaded_as_in_stock_code():
    def save_and_load():
        run = Accelerate()
        accelerator = run.prepare()
        run.step()
        state = run.prepared[1].state[run.model.lm_head.weight]
        state["exp_avg"] = torch.ones(3)
        accelerator.save_state()
        state.clear()
        accelerator.load_state()
        return run.prepared[1].state[run.model.lm_head.weight]["exp_avg"]

    found, warnings = alone(with_warnings(save_and_load))
    assert_same(found, torch.ones(3))
    assert len(warnings) == 1 and "exp_avg" in warnings[0]


def test_lightning_s_checkpoint_from_0_2_0_resumes_exactly():
    """That release added the generators under this key, and nothing else but the names."""

    class AsOfOld(Module):
        def on_save_checkpoint(self, checkpoint):
            states = optstate._entries.global_generators.generator_states()
            twister = states["numpy.random"]["state"]
            twister["key"] = twister["key"].tolist()
            checkpoint["optstate_generators"] = [states]

    interrupt(lambda **options: lambda: (run := Lightning(**options))(model=AsOfOld(run)))
    saved = torch.load("run/last.ckpt")
    del saved["optstate_run"]
    torch.save(saved, "run/last.ckpt")
    assert_same([alone(Lightning(resume=True))], unbroken(Lightning))


def test_three_ranks_sum_their_gradients_in_the_order_that_they_did():
    options = {"options": {"ddp_find_unused_parameters": False}}
    expected = on_ranks(3, HuggingFace("unbroken", attach=False, **options))
    interrupt(HuggingFace, 3, **options)
    assert_same(on_ranks(3, HuggingFace(resume=True, **options)), expected)


def test_the_list_of_private_names_is_whole():
    folder = Path(private_names.__file__).parent
    listed = set(re.findall(r"\w+", Path(private_names.__file__).read_text()))
    used = set()
    for path in (folder / name for name in os.listdir(folder) if name.endswith(".py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            used.add(getattr(node, "arg", None) if isinstance(node, ast.keyword) else None)
            used.add(node.value if isinstance(node, ast.Constant) else None)
    private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w+", str(name))}
    ours = {"_core", "_replace", "_Trainer", "_loaders", "_mask", "_orig", "_object_"}
    assert private - listed == ours
