"""`optdsl.checkpoint` resumes a run exactly in one process, or refuses it and changes nothing."""

import copy
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import lr_scheduler

import optdsl
from optdsl import checkpoint, optim
from optdsl.wrappers import EMA
from tests.checkpoints.support import without_ranks
from tests.support.catalogue import BY_STEM
from tests.support.oracle import assert_identical, snapshot
from tests.support.pretend import PretendDevice
from tests.support.runs import Net, assert_go_on_alike, set_grads, train, weights_of


def new(cls=optim.AdamW, seed=0, dtype=torch.float32, model=None, **options):
    model = model or Net(seed, dtype)
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    return model, cls(trained, **({"backend": "single"} if hasattr(cls, "rule") else {}), **options)


def resumed(folder, source, target):
    checkpoint.save(folder, *source)
    assert checkpoint.load(folder, *target) == {}
    return target


def combined(seed):
    model = Net(seed)
    matrices, others = ([each for each in model.parameters() if (each.ndim == 2) == kind] for kind in (True, False))
    parts = optim.Muon(matrices, backend="single"), optim.Prodigy(others, backend="single")
    return model, optdsl.combine(*parts, max_grad_norm=None if seed else 1.0)


@pytest.mark.quick(stem=["adafactor"], steps=[2])
@pytest.mark.quick(stem=["sgd"], steps=[0])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("stem", BY_STEM)
def test_every_rule_resumes(stem, steps, tmp_path):
    def run(seed):
        model = Net(seed)
        return model, BY_STEM[stem].cls([x for x in model.parameters() if x.ndim == 2], backend="single")

    source = train(*run(0), steps)
    assert_go_on_alike(resumed(tmp_path, source, run(1)), source)


@pytest.mark.quick(steps=[2])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("cls", "dtype", "options"),
    [
        (optim.AdamW, torch.float32, {"state_dtype": torch.int8, "amsgrad": True, "min_8bit_size": 4300}),
        (optim.AdamW, torch.float32, {"state_dtype": "bfloat16", "max_grad_norm": 0.5, "rounding_seed": 3}),
        (optim.AdamW, torch.bfloat16, {"exact_weights": True, "lr": 0.1}),
        (optim.AdamWScheduleFree, torch.bfloat16, {"exact_weights": False}),
        (optim.SGD, torch.bfloat16, {"momentum": 0.9, "dampening": 0.5, "state_dtype": torch.float32}),
        (torch.optim.AdamW, torch.float32, {"amsgrad": True}),
        (torch.optim.SGD, torch.float32, {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_settings_and_formats_need_not_be_told(cls, dtype, options, steps, tmp_path):
    source = train(*new(cls, 0, dtype, **options), steps)
    assert_go_on_alike(target := resumed(tmp_path, source, new(cls, 1, dtype)), source)
    assert_identical(snapshot(target[1]), snapshot(source[1]))


def test_a_format_that_was_told_converts_the_state(tmp_path):
    model, optimizer = resumed(tmp_path, source := train(*new(state_dtype="int8"), 2), new(state_dtype="float32"))
    state = optimizer.state[model.long]["exp_avg"]
    assert type(state) is torch.Tensor
    assert_identical(state, source[1].state[source[0].long]["exp_avg"].float())


@pytest.mark.parametrize("is_left_out", [False, True])
def test_a_layer_that_was_frozen_midway_keeps_its_state(is_left_out, tmp_path):
    source, model = train(*new(EMA[optim.AdamW], state_dtype="int8"), 2), Net(1)
    source[0].first.requires_grad_(False)
    train(*source, 1, start=2)[1].eval()
    model.first.requires_grad_(not is_left_out)
    target = new(EMA[optim.AdamW], model=model)
    model.first.requires_grad_(False)
    assert_go_on_alike(resumed(tmp_path, source, target), source)
    assert target[1].param_groups[0]["param_names"] == source[1].param_groups[0]["param_names"]
    source[0].requires_grad_(), model.requires_grad_()
    assert_go_on_alike(target, source)


def test_a_layer_that_the_saved_run_had_frozen_starts_afresh(tmp_path):
    models = Net(), Net()
    for each in models:
        each.first.requires_grad_(False)
    source, reference = train(*new(model=models[0]), 2), (models[1], optim.AdamW(models[1].parameters(), foreach=False))
    train(*reference, 2)[0].requires_grad_()
    assert_go_on_alike(resumed(tmp_path, source, new(seed=1)), reference)


@pytest.mark.quick(cls=[optim.AdamW], steps=[2])
@pytest.mark.quick(cls=[torch.optim.AdamW], steps=[0])
@pytest.mark.parametrize("cls", [optim.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("steps", [0, 2])
def test_saving_changes_nothing_and_gradients_stay(cls, steps, tmp_path):
    source, twin, target = train(*new(cls), steps), train(*new(cls), steps), new(cls, 1)
    set_grads(source[0], 5), set_grads(target[0], 5)
    grads, generator = [each.grad for each in target[0].parameters()], torch.get_rng_state()
    resumed(tmp_path, source, target)
    assert all(each.grad is grad for each, grad in zip(target[0].parameters(), grads, strict=True))
    assert_identical(torch.get_rng_state(), generator)
    assert_identical(snapshot(source[1]), snapshot(twin[1]))
    source[1].step(), target[1].step()
    assert_go_on_alike(target, source)


@pytest.mark.filterwarnings("error")
@pytest.mark.quick(cls=[EMA[optim.AdamW]], loaded_in=["eval"])
@pytest.mark.parametrize("cls", [EMA[optim.AdamW], optim.AdamWScheduleFree])
@pytest.mark.parametrize("loaded_in", ["train", "eval"])
@pytest.mark.parametrize("saved_in", ["train", "eval"])
def test_either_mode_loads_into_a_stepped_optimizer_in_either(cls, saved_in, loaded_in, tmp_path):
    source, target = (train(*new(cls, seed, torch.bfloat16, exact_weights=True), 2 + seed) for seed in (0, 1))
    getattr(source[1], saved_in)(), getattr(target[1], loaded_in)()
    assert_go_on_alike(resumed(tmp_path, source, target), source)


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_tied_weight_may_be_listed_twice(tmp_path):
    models = Net(0), Net(1)
    source, target = ((x, optim.AdamW(x.named_parameters(remove_duplicate=False), backend="single")) for x in models)
    assert_go_on_alike(resumed(tmp_path, train(*source, 2), target), source)


def test_a_combined_optimizer_resumes_with_its_shared_state(tmp_path):
    source = train(*combined(0), 3)
    assert_go_on_alike(resumed(tmp_path, source, combined(1)), source)


@pytest.mark.slow
def test_parameters_are_matched_by_name_through_the_wrappers_of_a_model(tmp_path):
    source, model = train(*new(), 2), Net(1)
    optimizer = optim.AdamW(list(model.parameters())[::-1], backend="single")
    model.first, model.norm = checkpoint_wrapper(model.first), nn.DataParallel(model.norm)
    checkpoint.save(tmp_path, torch.compile(source[0]), source[1])
    checkpoint.load(tmp_path, torch.compile(nn.DataParallel(model)), optimizer)
    assert_go_on_alike((model, optimizer), source)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["accelerate", "fabric", "lightning"])
def test_the_wrappers_of_trainers_are_taken_off(library, tmp_path):
    def wrapped(model, optimizer):
        if library == "accelerate":
            return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(model, optimizer)
        lightning = pytest.importorskip("lightning")
        if library == "fabric":
            return lightning.Fabric(accelerator="cpu").setup(model, optimizer)
        return model, lightning.pytorch.core.optimizer.LightningOptimizer(optimizer)

    source, target, plain = train(*new(state_dtype="int8"), 2), new(seed=1), new(seed=2)
    resumed(tmp_path, wrapped(*source), wrapped(*target))
    checkpoint.load(tmp_path, *plain)
    assert_identical(snapshot(plain[1]), snapshot(source[1]))
    assert_go_on_alike(target, source)


def test_offloaded_state_resumes(tmp_path):
    with PretendDevice("cuda"):
        source, target = (new(model=Net(seed).to("cuda"), offload=True) for seed in (0, 1))
        for param in source[0].parameters():
            param.grad = torch.ones_like(param)
        source[1].step()
        resumed(tmp_path, source, target)
        assert target[1].state[target[0].long]["exp_avg"].is_cpu
        assert_identical(snapshot(target[1]), snapshot(source[1]))


def test_a_hook_may_write_to_the_checkpoint_and_add_to_it(tmp_path):
    def halve(_, saved):
        assert saved["note"] == {1: "a"}
        for state in saved["state"].values():
            state["exp_avg"].mul_(0.5)

    source, (model, optimizer) = train(*new(), 1), new(seed=1)
    source[1].register_state_dict_post_hook(lambda _, saved: saved.update(note={1: "a"}))
    optimizer.register_load_state_dict_pre_hook(halve)
    resumed(tmp_path, source, (model, optimizer))
    assert_identical(optimizer.state[model.long]["exp_avg"], source[1].state[source[0].long]["exp_avg"] / 2)


LAYOUTS = {
    "optimizer": lambda model, optimizer: {"model": model, "optimizer": optimizer, "step": 2},
    "optim": lambda model, optimizer: {"model": model, "optim": optimizer, "step": 2},
    "app": lambda model, optimizer: {"app": {"model": model, "optim": optimizer, "step": 2}},
    "weights at the root": lambda model, optimizer: {**model, "optimizer": optimizer, "step": 2},
    "optimizer at the root": lambda model, optimizer: {"model": model, **optimizer, "step": 2},
}


@without_ranks
@pytest.mark.quick(layout=["optim", "app"], is_flat=[False])
@pytest.mark.quick(layout=["weights at the root"], is_flat=[True])
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torchs_own_checkpoint_resumes(layout, is_flat, tmp_path):
    source, target = train(*new(torch.optim.AdamW, amsgrad=True), 2), new(seed=1)
    states = get_state_dict(*source, options=StateDictOptions(flatten_optimizer_state_dict=is_flat))
    dcp.save(LAYOUTS[layout](*states), checkpoint_id=tmp_path)
    assert checkpoint.load(tmp_path, *target) == {"step": 2}
    assert_go_on_alike(target, source, 1e-6)


@without_ranks
@pytest.mark.quick(way=["flat"], state_dtype=[torch.int8])
@pytest.mark.quick(way=["numbered"], state_dtype=[torch.bfloat16])
@pytest.mark.parametrize("way", ["nested", "flat", "numbered"])
@pytest.mark.parametrize("state_dtype", [torch.int8, torch.bfloat16])
def test_a_checkpoint_of_torchs_functions_shows_its_format(state_dtype, way, tmp_path):
    source, target = train(*new(state_dtype=state_dtype), 2), new(seed=1)
    options = StateDictOptions(flatten_optimizer_state_dict=way == "flat")
    states = get_state_dict(*source, options=options)
    if way == "numbered":
        states = nn.DataParallel(source[0]).state_dict(), source[1].state_dict()
    dcp.save(LAYOUTS["optim"](*states), checkpoint_id=tmp_path)
    checkpoint.load(tmp_path, *target)
    assert_go_on_alike(target, source)


@without_ranks
@pytest.mark.parametrize("cls", [optim.AdamW, torch.optim.AdamW])
def test_torchs_functions_read_the_folder(cls, tmp_path):
    source, target = new(cls), new(cls, 1)
    source[0].unused.requires_grad_(False), target[0].unused.requires_grad_(False)
    scheduler = lr_scheduler.StepLR(source[1], 1)
    for _ in range(2):
        checkpoint.save(tmp_path, *train(*source, 1, scheduler=scheduler), scheduler=scheduler, step=2)
    saved = LAYOUTS["optimizer"](*get_state_dict(*target)) | {"step": 0, "scheduler": {"last_epoch": 0}}
    dcp.load(saved, checkpoint_id=tmp_path)
    set_state_dict(*target, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    assert (saved["step"], saved["scheduler"]) == (2, {"last_epoch": 2})
    assert_go_on_alike(target, source)


SCHEDULERS = {
    "milestones": partial(lr_scheduler.MultiStepLR, milestones=[1, 4]),
    "function": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: (1 + step) / 10),
    "cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=10),
    "sequence": lambda x: lr_scheduler.SequentialLR(x, [lr_scheduler.LinearLR(x), lr_scheduler.StepLR(x, 1)], [4]),
}


@pytest.mark.quick(kind=["milestones"], is_built_first=[True])
@pytest.mark.quick(kind=["cycle"])
@pytest.mark.parametrize("is_built_first", [True, False])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_resumes_whenever_it_is_built(kind, is_built_first, tmp_path):
    source, target = new(), new(seed=1)
    train(*source, 3, scheduler=(saved := SCHEDULERS[kind](source[1])))
    checkpoint.save(tmp_path, *source, scheduler=saved, step=3)
    if is_built_first:
        assert checkpoint.load(tmp_path, *target, scheduler=(scheduler := SCHEDULERS[kind](target[1]))) == {"step": 3}
    else:
        assert checkpoint.load(tmp_path, *target) == {"step": 3}
        checkpoint.load(tmp_path, scheduler=(scheduler := SCHEDULERS[kind](target[1])))
    train(*source, 3, scheduler=saved), train(*target, 3, scheduler=scheduler)
    assert_go_on_alike(target, source)


@without_ranks
def test_a_scheduler_in_torchs_checkpoint_gets_its_numbered_keys_back(tmp_path):
    (model, optimizer), target = new(), new(seed=1)
    saved = {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS["milestones"](optimizer)}
    dcp.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(tmp_path, *target, scheduler=(scheduler := lr_scheduler.MultiStepLR(target[1], [7])))
    assert (type(scheduler.milestones), scheduler.milestones) == (Counter, {1: 1, 4: 1})


def test_plain_values_and_other_modules_come_back_as_they_were(tmp_path):
    values = {"empty": {}, "numbered": {1: [{}, (2, None)]}, "nested": {"a": [{"b": []}, 3], "c.d": None}, "none": None}
    teacher, loaded = Net(2), Net(3)
    checkpoint.save(tmp_path, Net(), teacher=teacher, generator=torch.get_rng_state(), **values)
    found = checkpoint.load(tmp_path, teacher=loaded)
    assert_identical(found.pop("generator"), torch.get_rng_state())
    assert found == values
    assert_identical(weights_of(loaded), weights_of(teacher))


def test_the_first_layout_of_the_folder_still_loads():
    """It holds one step with exact weights, from a weight of 1 with a gradient of 2, and is never written again."""
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    optimizer = optim.SGD(model.parameters(), backend="single")
    scheduler = lr_scheduler.MultiStepLR(optimizer, [9])
    assert checkpoint.load(Path(__file__).with_name("first_folder"), model, optimizer, scheduler=scheduler) == {
        "step": 1
    }
    assert optimizer.float32_weights()[model.weight].item() == 1 - 2**-11
    assert optimizer.state[model.weight]["momentum_buffer"].item() == 2
    assert (scheduler.milestones, optimizer.param_groups[0]["lr"]) == ({1: 1}, 2**-13)


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        (partial(optim.AdamW8bit, min_8bit_size=4300), optim.AdamW8bit),
        (partial(optim.AdamW, state_dtype="int8"), optim.AdamW8bit),
        (optim.AdamW8bit, optim.AdamW),
    ],
)
def test_bitsandbytes_classes_get_the_saved_least_size(saving, loading, tmp_path):
    source, target = ((x, cls(x.parameters(), backend="single")) for x, cls in ((Net(0), saving), (Net(1), loading)))
    resumed(tmp_path, train(*source, 2), target)
    assert target[1].param_groups[0]["min_8bit_size"] == source[1].param_groups[0]["min_8bit_size"]
    assert_go_on_alike(target, source)


def test_a_checkpoint_of_floats_leaves_the_least_size_alone(tmp_path):
    _, optimizer = resumed(tmp_path, train(*new(), 1), new(optim.AdamW8bit))
    assert optimizer.param_groups[0]["min_8bit_size"] == 4096


@pytest.mark.quick(cls=[optim.AdamWScheduleFree])
@pytest.mark.parametrize("cls", [EMA[optim.AdamW], optim.AdamWScheduleFree])
def test_after_eval_the_weights_are_the_average_and_a_step_needs_train(cls, tmp_path):
    source, alone = train(*new(cls), 3), Net(2)
    average = source[1].eval_weights()
    source[1].eval()
    model, optimizer = resumed(tmp_path, source, new(cls, 1))
    checkpoint.load(tmp_path, alone)
    assert_identical(list(alone.parameters()), [average[each] for each in source[0].parameters()])
    set_grads(model, 3)
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        optimizer.step()
    assert_go_on_alike((model, optimizer), source)


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_model_of_transformers_with_tied_weights_resumes(has_lora, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def run(seed):
        torch.manual_seed(seed)
        sizes = {"vocab_size": 80, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
        model = transformers.LlamaForCausalLM(config).bfloat16()
        if has_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"]))
        return model, optdsl.create(model, "ema[muon]", backend="single")

    source = train(*run(0), 2)
    source[1].eval()
    model, _ = target = resumed(tmp_path, source, run(1))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_go_on_alike(target, source)


@pytest.mark.slow
def test_4_bit_layers_resume_on_the_same_base_and_refuse_another(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")

    def run(base, seed):
        torch.manual_seed(base)
        model = nn.Sequential(bnb.nn.Linear4bit(64, 64, quant_type="nf4")).to("cpu")
        torch.manual_seed(seed)
        return new(model=model.append(nn.Linear(64, 2)))

    source, other = train(*run(0, 0), 2), run(1, 1)
    assert_go_on_alike(resumed(tmp_path, source, run(0, 1)), source)
    before = weights_of(other[0])
    with pytest.raises(ValueError, match=r"'0\.weight' was quantized from other values"):
        checkpoint.load(tmp_path, *other)
    assert_identical(weights_of(other[0]), before)


def test_weights_that_differ_are_not_tied(tmp_path):
    checkpoint.save(tmp_path, changed(tied=nn.Linear(70, 70, bias=False))[0])
    with pytest.raises(ValueError, match=r"ties 'tied\.weight' to 'second\.weight', but they differ"):
        checkpoint.load(tmp_path, Net())
    (diverged := Net()).tied.weight.data[0] = torch.nan
    checkpoint.save(tmp_path, diverged)
    checkpoint.load(tmp_path, model := Net(1))
    assert model.second.weight[0].isnan().all()


def changed(**layers):
    model = Net(1)
    for name, layer in layers.items():
        setattr(model, name, layer)
    return new(model=model)


def regrouped(*sizes):
    params = iter((model := Net(1)).parameters())
    return model, optim.AdamW([{"params": [next(params) for _ in range(size)]} for size in sizes], backend="single")


def damage(folder, pattern, change):
    [file] = folder.glob(pattern)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    return new(seed=1)


REFUSALS = {
    "Lion can't continue .* Adam saved it": lambda _: new(optim.Lion, 1),
    "RAdam can't continue .* Adam saved it": lambda _: new(torch.optim.RAdam, 1),
    "AdamW can't read 'exp_avg', 'exp_avg_sq'": lambda _: new(torch.optim.AdamW, 1),
    r"'last.weight' has shape \(1, 70\) in the checkpoint, and \(2, 70\)": lambda _: changed(last=nn.Linear(70, 2)),
    "it lacks 'more.weight' and also has 'last.bias'": lambda _: changed(last=None, more=nn.Linear(1, 1, False)),
    r"group 0 is spread over the optimizer's groups \[0, 1\]": lambda _: regrouped(5, 6),
    "has 'unused.bias', which the optimizer lacks": lambda _: regrouped(10),
    "has no file .metadata": lambda folder: damage(folder, ".metadata", None),
    "metadata is truncated or damaged": lambda folder: damage(folder, ".metadata", lambda data: data[:-9]),
    "distcp is missing": lambda folder: damage(folder, "*.distcp", None),
    "distcp is truncated": lambda folder: damage(folder, "*.distcp", lambda data: data[:-1]),
    "'optimizer.state.last.bias.* can't be read": lambda x: damage(x, "*.distcp", lambda data: data[:-99] + bytes(99)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(message, tmp_path):
    source = train(*new(state_dtype="int8"), 2)
    checkpoint.save(tmp_path, *source, scheduler=lr_scheduler.StepLR(source[1], 5))
    model, optimizer = train(*REFUSALS[message](tmp_path), 1)
    scheduler = lr_scheduler.StepLR(optimizer, 7)

    def others():
        return [{**group, "params": list(map(id, group["params"]))} for group in optimizer.param_groups], vars(
            scheduler
        )

    before, others_before = (weights_of(model), snapshot(optimizer)), list(map(copy.copy, others()))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        checkpoint.load(tmp_path, model, optimizer, scheduler=scheduler)
    assert_identical((weights_of(model), snapshot(optimizer)), before)
    assert list(others()) == others_before


def test_bad_arguments_are_refused(tmp_path):
    model, optimizer = new()
    checkpoint.save(tmp_path, model, step=1)
    calls = {
        "has no optimizer": lambda: checkpoint.load(tmp_path, model, optimizer),
        "has no 'scaler'. Its extras are: 'step'": lambda: checkpoint.load(
            tmp_path, scaler=torch.amp.GradScaler("cpu")
        ),
        "returns them": lambda: checkpoint.load(tmp_path, model, step=0),
        "pass the model too": lambda: checkpoint.load(tmp_path, optimizer=optimizer),
        "to_empty": lambda: checkpoint.load(tmp_path, Net().to("meta")),
        "on the meta device": lambda: checkpoint.save(tmp_path, Net().to("meta")),
        "not in the model": lambda: checkpoint.save(tmp_path, Net(), optimizer),
        "must be a torch.nn.Module": lambda: checkpoint.save(tmp_path, optimizer, model),
        "optdsl.combine makes one": lambda: checkpoint.save(tmp_path, model, [optimizer]),
        "is a URL": lambda: checkpoint.save(tmp_path.as_uri(), model),
        "can't name a part": lambda: checkpoint.save(tmp_path, model, optdsl=1),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert checkpoint.load(tmp_path, model) == {"step": 1}
