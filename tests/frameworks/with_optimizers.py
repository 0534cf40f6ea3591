"""The shipped schemas against pytorch_optimizer's classes, and the C++ examples."""

import copy
import functools
import re
from pathlib import Path

import numpy
import optstate
import pytest
import pytorch_optimizer as po
import torch
from common import assert_same, label, save_model, state_by_name, train
from conftest import driver
from conftest import optstate as command
from formats.test_continue import assert_equal_values
from pytorch_optimizer.optimizer.utils.galore import GaLoreProjector
from torch import nn

torch.serialization.add_safe_globals([GaLoreProjector])

SHAPES = [(), (1,), (7,), (6, 4), (3, 8), (4, 4), (5, 1, 3), (2, 7, 3, 4), (3, 2, 4, 5, 2)]
# Where all sizes merge into one, pytorch_optimizer's SOAP fails.
MERGING = [(), (14,), (6, 4), (14, 2), (2, 7, 3, 4), (3, 2, 4, 5, 2)]
PROJECTED = {"rank": 2, "update_proj_gap": 2, "scale": 1.0}


def model_of(shapes=SHAPES, dtype=torch.float32):
    torch.manual_seed(0)
    numpy.random.seed(0)
    return nn.ParameterDict({f"p{i}": torch.randn(s).to(dtype) for i, s in enumerate(shapes)})


def attention():
    torch.manual_seed(0)
    inner = {"q_proj": nn.Linear(8, 8), "qkv": nn.Linear(8, 24), "conv": nn.Conv3d(1, 2, (2, 3, 1))}
    return nn.ModuleDict(
        {"embed": nn.Embedding(5, 8), "attn": nn.ModuleDict(inner), "rest": model_of()}
    )


def normuon(params, **options):
    groups = [[p for p in params if (p.ndim > 1) == flag] for flag in (True, False)]
    return po.NorMuon([{"params": g, "use_muon": g is groups[0]} for g in groups], **options)


def lookahead(params, inner=po.SOAP, **options):
    return po.Lookahead(inner(params), **options)


MOMENTUM = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
CASES = [
    ("soap", po.SOAP, {}),
    ("soap", po.SOAP, {"precondition_1d": True, "precondition_frequency": 2, "shampoo_beta": 0.9}),
    ("soap", po.SOAP, {"max_precondition_dim": 5, "precondition_1d": True, "maximize": True}),
    (
        "soap",
        po.SOAP,
        {"merge_dims": True, "max_precondition_dim": 12, "precondition_frequency": 3},
    ),
    (
        "soap",
        po.SOAP,
        {
            "merge_dims": True,
            "max_precondition_dim": 12,
            "data_format": "channels_last",
            "precondition_frequency": 3,
        },
    ),
    ("kron", po.Kron, {}),
    *[
        ("kron", po.Kron, {"memory_save_mode": m})
        for m in ("one_diag", "smart_one_diag", "all_diag")
    ],
    (
        "kron",
        po.Kron,
        {"max_size_triangular": 4, "min_ndim_triangular": 1, "memory_save_mode": "smart_one_diag"},
    ),
    ("kron", po.Kron, {"mu_dtype": torch.bfloat16, "precondition_dtype": torch.float64}),
    ("sm3", po.SM3, {}),
    ("sm3", po.SM3, {"momentum": 0.9, "beta": 0.5}),
    ("normuon", normuon, {}),
    (
        "normuon",
        normuon,
        {"ns_coeffs": [(3.0, -4.0, 2.0), (2.0, -1.5, 0.5)], "update_scale": "match_rms"},
    ),
    ("adam_mini", po.AdamMini, {"num_embeds": 8, "num_heads": 4, "num_query_groups": 2}),
    ("adam_mini", po.AdamMini, {"num_embeds": 8, "num_heads": 2}),
    ("ademamix", po.AdEMAMix, {}),
    ("ademamix", po.AdEMAMix, {"t_alpha_beta3": 5, "cautious": True}),
    ("apollo", po.APOLLO, {}),
    *[
        ("apollo", po.APOLLO, PROJECTED | {"projection_type": p})
        for p in ("std", "reverse_std", "right", "left", "full", "random")
    ],
    (("lookahead", "soap"), lookahead, {"k": 3, "alpha": 0.25}),
    ("lookahead", lookahead, {"k": 3}),
    ("lookahead", lookahead, {"inner": MOMENTUM, "k": 2, "pullback_momentum": "pullback"}),
    (("lookahead", "sam"), lookahead, {"inner": lambda p: po.SAM(p, torch.optim.AdamW), "k": 3}),
    ("sam", po.SAM, {"base_optimizer": torch.optim.AdamW, "rho": 0.1}),
]


class Run:
    def __init__(self, kind, make, options):
        is_mini = make is po.AdamMini
        self.model = (
            attention() if is_mini else model_of(MERGING if "merge_dims" in options else SHAPES)
        )
        self.params = dict(self.model.named_parameters())
        self.optimizer = make(self.model if is_mini else list(self.params.values()), **options)
        self.checkpoint = optstate.Checkpoint(model=self.model).add(
            "optimizer", self.optimizer, kind=kind
        )

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            sum(p.sin().sum() for p in self.params.values()).backward()  # SAM starts from one.
            train(self.optimizer, self.params, 1)
        return copy.deepcopy(dict(self.model.state_dict()))


def places_of_tensors(value):
    items = vars(value) if isinstance(value, GaLoreProjector) else value
    keys = items if isinstance(items, dict) else range(len(items)) if type(items) is list else ()
    for key in keys:
        if isinstance(items[key], torch.Tensor):
            yield items, key
        elif key != "param_groups":
            yield from places_of_tensors(items[key])


@pytest.mark.parametrize(("kind", "make", "options"), CASES, ids=label)
def test_a_shipped_schema_resumes_the_real_class_exactly(kind, make, options):
    run = Run(kind, make, options)
    run.checkpoint.save("start.optstate")
    run.train(4)
    files = ["run.optstate", "run.pt", "run-dcp"]
    for file in files:
        run.checkpoint.save(file, format="dcp" if file == "run-dcp" else "automatic")
    expected = run.train(4)
    for file in files:
        for target in (run, Run(kind, make, options)):
            target.checkpoint.load(file)
            assert_same(target.train(4), expected)
    run.checkpoint.load("start.optstate")
    assert_same(run.train(8), expected)


@pytest.mark.parametrize(("kind", "make", "options"), CASES, ids=label)
def test_a_shipped_schema_knows_the_shape_and_dtype_of_every_tensor(kind, make, options):
    run = Run(kind, make, options)
    run.train(2)
    inner = getattr(run.optimizer, "optimizer", run.optimizer)
    has_inner_schema = kind != "lookahead" or "inner" in options
    places = list(places_of_tensors([run.optimizer.state, inner.state if has_inner_schema else {}]))
    places = [
        (holder, key) for holder, key in places if not (isinstance(key, str) and key == "step")
    ]
    assert len(places) >= len(run.params)
    for holder, key in places:
        good = holder[key]
        wrong = [torch.zeros([size + 1 for size in good.shape] or [2], dtype=good.dtype)]
        for bad in wrong + [good.to(torch.float16)] * (key != "ortho_matrix"):
            holder[key] = bad
            with pytest.raises(optstate.Error):
                run.checkpoint.save("run.optstate")
        holder[key] = good


def test_soap_has_a_factor_exactly_where_its_dimension_is_small_enough():
    run = Run("soap", po.SOAP, {"max_precondition_dim": 5})
    run.train(2)
    factors = run.optimizer.state[run.params["p3"]]["GG"]
    factors[:] = torch.zeros(6, 6), []
    with pytest.raises(optstate.Error, match=r"(?s)GG\[0\] is there, but.*GG\[1\] is missing"):
        run.checkpoint.save("run.optstate")


def test_state_that_records_its_parameter_s_size_does_not_follow_another():
    run = Run("adam_mini", po.AdamMini, {"num_embeds": 8, "num_heads": 2})
    run.train(1)
    with pytest.raises(optstate.Error, match="began as param.numel"):
        old, new = run.params["rest.p2"], nn.Parameter(torch.ones(2))
        optstate.replace(run.optimizer, old, new, [0, 1], kind="adam_mini")


def test_sm3_keeps_one_accumulator_for_sparse_gradients():
    model = nn.Embedding(5, 3, sparse=True)
    optimizer = po.SM3(model.named_parameters())
    model(torch.tensor([1, 3])).sum().backward()
    optimizer.step()
    optstate.save("run.optstate", optimizer, kind="sm3")
    loaded = po.SM3(model.named_parameters())
    optstate.load("run.optstate", loaded, kind="sm3")
    assert_same(loaded.state_dict(), optimizer.state_dict())


WRAPPERS = [c for c in CASES if c[1] in (lookahead, po.SAM)]
WRAPPERS.append(("sam", po.SAM, {"base_optimizer": po.AdaBelief}))  # That one has no schema.


@pytest.mark.parametrize(("kind", "make", "options"), WRAPPERS, ids=label)
def test_a_wrapper_s_file_is_its_own_state_dict_both_ways(kind, make, options):
    run = Run(kind, make, options)
    run.train(4)
    run.checkpoint.save("ours.pt")
    torch.save(
        {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}, "stock.pt"
    )
    expected = run.train(4)
    stock, saved = Run(kind, make, options), torch.load("ours.pt")
    stock.model.load_state_dict(saved["model"])
    stock.optimizer.load_state_dict(saved["optimizer"])
    assert_same(stock.train(4), expected)
    ours = Run(kind, make, options)
    ours.checkpoint.load("ours.pt")
    assert_same(ours.train(4), expected)
    ours.checkpoint.global_generators = False
    ours.checkpoint.load("stock.pt", by_position=True)
    assert_same(ours.train(4), expected)


@pytest.mark.parametrize(("kind", "make", "options"), WRAPPERS, ids=label)
def test_the_command_sees_a_wrapper_in_its_class_s_layout(kind, make, options):
    run = Run(kind, make, options)
    run.train(4)
    first, second = list(run.params)[:2]
    swap = ("--rename", f"{first}={second}", "--rename", f"{second}={first}")
    for ending in ("optstate", "pt"):
        run.checkpoint.save(f"run.{ending}")
        command("convert", f"run.{ending}", f"{ending}.pt", *swap)
    expected = torch.load("optstate.pt")["optimizer"]
    assert_same(torch.load("pt.pt")["optimizer"], expected)
    assert repr(expected) != repr(torch.load("run.pt")["optimizer"])


def test_slow_weights_are_never_made_from_the_weights_before_a_load():
    run = Run("lookahead", lookahead, {"k": 3})
    run.checkpoint.save("run.pt")
    saved = torch.load("run.pt")
    saved["optimizer"]["lookahead_state"] = {}
    torch.save(saved, "run.pt")
    with pytest.raises(optstate.Error, match="would copy the weights"):
        run.checkpoint.load("run.pt")


def test_a_wrapper_follows_names_and_refuses_another_inner_optimizer():
    run = Run(("lookahead", "soap"), lookahead, {"k": 3})
    run.train(4)
    run.checkpoint.save("run.optstate")
    assert "follows the rules of lookahead" in command("verify", "run.optstate")
    expected = run.train(4)
    turned = Run(("lookahead", "soap"), lambda params: lookahead(params[::-1], k=7), {})
    report = turned.checkpoint.load("run.optstate")
    assert report.changed["optimizer/global.k"] == (7, 3)
    assert len(report.loaded) == len(set(report.loaded))
    assert_same(turned.train(4), expected)

    other = Run("lookahead", lookahead, {"inner": MOMENTUM})
    before = copy.deepcopy(other.optimizer.state_dict())
    with pytest.raises(optstate.Error, match="holds state of soap, expected sgd"):
        other.checkpoint.load("run.optstate")
    assert_same(other.optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("kind", "make", "options"),
    [c for c in CASES if c[0] in ("soap", ("lookahead", "soap"))],
    ids=label,
)
@pytest.mark.parametrize("start", [0, 4])
def test_the_cpp_examples_continue_a_python_run_as_python_would(kind, make, options, start):
    run = Run(kind, make, options)
    train(run.optimizer, run.params, start)
    run.checkpoint.save("python.optstate")
    name = kind if kind == "soap" else "-".join(kind)
    driver(name, save_model(run.params), "python.optstate", "cpp.pt", 8)
    train(run.optimizer, run.params, 12)
    finisher = Run(kind, make, options)
    finisher.checkpoint.load("cpp.pt", skip=["flat", "sections"])
    train(finisher.optimizer, finisher.params, 4)
    assert_same(dict(finisher.model.state_dict()), dict(run.model.state_dict()))


@pytest.mark.parametrize(
    ("kind", "make", "options"),
    [
        ("kron", po.Kron, {"mu_dtype": torch.bfloat16, "max_size_triangular": 4}),
        ("sm3", po.SM3, {}),
        (
            "normuon",
            lambda p: po.NorMuon([{"params": p[1:], "use_muon": True}], ns_coeffs="quintic"),
            {},
        ),
        ("sam-adamw", po.SAM, {"base_optimizer": torch.optim.AdamW}),
    ],
)
def test_state_passes_through_the_generated_structs(kind, make, options):
    run = Run(kind.removesuffix("-adamw"), make, options)
    run.train(3)
    run.checkpoint.save("python.pt")
    saved = torch.load("python.pt")["optimizer"]
    trained = {name: run.params[name] for name in saved["param_groups"][0]["param_names"]}
    driver(kind, save_model(trained), "python.pt", "cpp.pt", 0)
    crossed = torch.load("cpp.pt")["optimizer"]
    assert_equal_values(state_by_name(crossed), state_by_name(saved))
    for groups in (crossed["param_groups"], saved["param_groups"]):
        del groups[0]["params"], groups[0]["param_names"]
    assert_equal_values(crossed["param_groups"], saved["param_groups"])


@pytest.mark.parametrize(
    ("make", "lines"),
    [
        (
            po.SOAP,
            ['shape: "[param.shape[index]] * 2"', 'null_items: "[]"', "group.max_precondition_dim"],
        ),
        (po.SM3, ['wire: "accumulator_{index}"']),
        (po.Shampoo, ['wire: "pre_cond_{index}"', 'shape: "[param.shape[index]] * 2"']),
        (
            functools.partial(po.Kron, max_size_triangular=12),
            ["mu_dtype: optstate.Dtype = null", "if group.mu_dtype is None else"],
        ),
        (normuon, ['when: "group.use_muon"', 'default: "[(3.4445, -4.775, 2.0315)]"']),
    ],
    ids=label,
)
def test_inference_finds_exact_rules(make, lines):
    text = optstate.infer_schema(make, kind="mine")
    state = re.sub(r"/// The source sets this.*\n.*\n", "", text[text.index("table State") :])
    assert [line for line in lines if line not in text] == []
    assert [word for word in ("optstate.Any", "any", "_,", "_]", "optional") if word in state] == []
    Path("mine.fbs").write_text(text)
    run = Run(optstate.load_schema("mine.fbs"), make, {})
    if make is normuon:  # An embedding normally goes to AdamW.
        run.optimizer.param_groups[1]["params"].append(
            run.optimizer.param_groups[0]["params"].pop(0)
        )
    run.train(3)
    run.checkpoint.save("run.optstate")
