"""optdsl's configs under torchtitan's optimizer step, scheduler, clipping and checkpointer."""

import copy
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from optdsl.optim import Muon
from tests.frameworks.titan import CASES, TOKENS, Decoder, Optimizer, OptimizersContainer, Run, named, titan
from tests.support.oracle import assert_identical
from tests.support.recipes import follow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
LIKE_TITANS = {"betas": (0.9, 0.95), "weight_decay": 0.1, "eps": 1e-4}


def its_own(container=titan.OptimizersContainer):
    return container.Config(optimizers=[titan.AdamW.Config(pattern=".*", lr=0.01, **LIKE_TITANS)])


def test_adamw_follows_torchtitans_and_each_resumes_the_others_checkpoint(tmp_path):
    ours, expected = named("adamw", **LIKE_TITANS), Run(its_own(), tmp_path / "theirs").train()
    torch.testing.assert_close(Run(ours, tmp_path / "ours").train(), expected)
    torch.testing.assert_close(Run(ours, tmp_path / "theirs").resume(), expected)
    torch.testing.assert_close(Run(its_own(), tmp_path / "ours").resume(), expected)

    # An average may be added on the way.
    (run := Run(named("ema[adamw]", ema_decay=0.5), tmp_path / "theirs")).resume()
    run.optim.zero_grad()
    torch.testing.assert_close(run.weights(), expected)


@pytest.mark.quick(name=["ema[adamw]", "adamw"])
@pytest.mark.parametrize("name", CASES)
def test_resuming_is_exact(name, tmp_path):
    expected = Run(named(name, **CASES[name]), tmp_path).train()
    assert_identical(Run(named(name, **CASES[name]), tmp_path).resume(), expected)


def test_the_recipe_beside_torchtitans_own_optimizer_and_an_unused_weight(tmp_path):
    def started():
        config = follow("torchtitan", config=SimpleNamespace(optim=titan.Optim.Config()))["config"].optim.optimizer
        config.optimizers[0].options["backend"] = "foreach"
        config.optimizers.insert(0, titan.AdamW.Config(pattern="tok_embeddings"))
        json.dumps(config.to_dict())  # torchtitan logs it so.
        (model := Decoder()).unused = torch.nn.Parameter(torch.zeros(3))
        return Run(config, tmp_path, model=model)

    expected = (run := started()).train()
    assert_identical(started().resume(), expected)
    assert [type(each) for each in run.optim.optimizers] == [titan.AdamW, Muon]
    assert run.optim.lr_schedulers.get_metrics().keys() == {"lr/AdamW", "lr/Muon/0", "lr/Muon/1"}


def test_validation_and_the_saved_models_hold_the_average(tmp_path):
    plain, run = Run(named("adamw"), tmp_path / "plain"), Run(named("ema[adamw]", ema_decay=0.5), tmp_path)
    average = plain.weights()
    for step in range(1, 7):
        average = {name: average[name].lerp(weight, 0.5) for name, weight in plain.train(step, step).items()}
        run.train(step, step)
        if step == 2:
            assert run.model.eval() is run.model
            torch.testing.assert_close(run.weights(), average)
        if step % 3 == 0:
            saved = {name: torch.empty_like(each) for name, each in average.items()}
            dcp.load(saved, checkpoint_id=tmp_path / f"checkpoint/step-{step}")
            torch.testing.assert_close(saved, average)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ema[adamw]", "adamw_schedule_free"])
def test_exact_weights_resume_with_an_average_in_the_model(name, tmp_path):
    def started():
        return Run(named(name, exact_weights=True), tmp_path, model=Decoder().bfloat16())

    expected = started().train()
    assert_identical(started().resume(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ema[adamw]", "adamw_schedule_free"])
def test_an_average_starts_from_the_weights_that_are_loaded_alone(name, tmp_path):
    weights = Run(named("adamw"), tmp_path).train()
    (loaded := Decoder()).load_state_dict(weights)
    run = Run(named(name), tmp_path / "run", initial_load_path=str(tmp_path / "checkpoint/step-6"))
    assert run.checkpointer.load()
    assert_identical(run.train(), Run(named(name), tmp_path / "expected", model=loaded).train())


@pytest.mark.parametrize("name", ["ema[adamw]", "adamw_schedule_free"])
def test_what_an_asynchronous_save_reads_outlasts_the_start_of_the_next_step(name, tmp_path):
    (run := Run(named(name, exact_weights=True), tmp_path, model=Decoder().bfloat16())).train(last=2)
    saving = run.checkpointer.states["model"].state_dict() | run.optim.optimizers.state_dict()
    saving = {key: value for key, value in saving.items() if isinstance(value, torch.Tensor)}
    expected = copy.deepcopy(saving)
    assert_identical({name: saving[name] for name in run.weights()}, run.weights())
    run.optim.zero_grad()
    assert not torch.equal(run.model.lm_head.weight, saving["lm_head.weight"])
    assert_identical(saving, expected)


def test_saving_and_validating_leave_no_trace_in_a_run_with_ema(tmp_path):
    plain, run = (Run(named("ema[adamw]", ema_decay=0.5), tmp_path) for _ in range(2))
    plain.checkpointer.save = lambda step, last_step: None
    run.train(last=4), run.model.eval(), run.train(first=5)
    plain.train(), plain.model.eval()
    assert_identical(run.weights(), plain.weights())


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_of_the_model_has_no_tie_to_the_optimizer(copied, tmp_path):
    weights = (run := Run(named("ema[adamw]", ema_decay=0.5), tmp_path)).train(last=2)
    other = copied(run.model)
    assert other.eval() is other and not other.training and run.model.training
    assert_identical([dict(other.state_dict()), run.weights()], [weights, weights])
    assert other.state_dict()["lm_head.weight"].data_ptr() == other.lm_head.weight.data_ptr()


def test_the_switch_for_cuda_graphs_keeps_its_rate_in_one_tensor(tmp_path):
    def started(is_on):
        config, model = named("adamw", backend="auto" if is_on else "foreach"), Decoder()
        optimizers = config.build(model_parts=[model], enable_cuda_graph=is_on)
        return model, optimizers, titan.LRSchedulersContainer.Config().build(optimizers=optimizers, training_steps=6)

    def trained(model, optimizers, schedulers):
        for tokens in TOKENS[:2]:
            optimizers.zero_grad()
            model(tokens).backward()
            optimizers.step()
            schedulers.step()
        return model.state_dict()

    torch.testing.assert_close(trained(*(first := started(True))), trained(*started(False)))
    [optimizer] = second = started(True)[1]
    rate = optimizer.param_groups[0]["lr"]
    dcp.save({"optimizer": first[1]}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": second}, checkpoint_id=tmp_path)
    assert optimizer.param_groups[0]["lr"] is rate and optimizer.param_groups[0]["capturable"]
    assert rate == first[1].optimizers[0].param_groups[0]["lr"]


def test_each_stage_of_a_pipeline_gets_the_groups_of_the_whole_model():
    def algorithms(*parts):
        groups = (group for each in named("muon").build(model_parts=list(parts)) for group in each.param_groups)
        return {name: group["algorithm"] for group in groups for name in group["param_names"]}

    first, second = Decoder(), Decoder()
    del first.layers["1"], second.layers["0"]
    first.lm_head = second.tok_embeddings = None
    assert algorithms(first, second) == algorithms(Decoder())
    assert algorithms(first)["layers.0.2.weight"] == "muon"


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'muon'"):
        Optimizer.Config(name="muno")
    with pytest.raises(TypeError, match="no option 'rate'"):
        Optimizer.Config(name="muon", options={"rate": 0.1})
    with pytest.raises(ValueError, match="during the backward pass"):
        Optimizer.Config(name="galore_adamw_layerwise")
    with pytest.raises(TypeError, match=r"optdsl\.frameworks\.torchtitan\.OptimizersContainer"):
        titan.OptimizersContainer.Config(optimizers=named("adamw").optimizers).build(model_parts=[Decoder()])
    Run(its_own(OptimizersContainer), tmp_path).train(last=3)
    with pytest.raises(ValueError, match="another optimizer's"):
        Run(named("lion"), tmp_path).resume()
