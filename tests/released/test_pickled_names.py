"""Pickles name few of optdsl's classes, and open after those have moved."""

import io
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch

from optdsl import optim
from tests.released import runs
from tests.support.oracle import make_params, train


def test_a_new_pickle_names_no_class_of_the_runtime():
    optimizer = train(optim.AdamW(make_params([(3,)]), max_grad_norm=1.0, backend="single"), 2)
    data = pickle.dumps(optimizer)
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("optdsl")] == ["optdsl_generated.adamw.optimizer"]
    assert pickle.loads(data).grad_norm == optimizer.grad_norm > 0


def test_a_released_pickle_keeps_the_last_norm():
    optimizer = pickle.loads((run := runs.BY_NAME["3c33f21-clipped"]).file("pickle").read_bytes())
    runs.set_grads(run, again := runs.start(run), runs.BEFORE[-1])
    norm = torch.cat([param.grad.flatten() for param in runs.params_of(again)]).norm()
    assert (float(optimizer.grad_norm), int(optimizer.skipped_steps)) == (pytest.approx(float(norm)), 0)


@pytest.mark.slow
def test_a_moved_class_opens_before_optdsl_is_imported():
    script = r"import pickle; print(pickle.loads(b'coptdsl.runtime.model.quantized\nQuantized\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "Quantized"


def test_8_bit_state_opens_under_its_released_name_with_weights_only():
    optimizer = pickle.loads(runs.BY_NAME["3c33f21-int8"].file("pickle").read_bytes())
    state, name = optimizer.state[runs.params_of(optimizer)[0]]["exp_avg"], "optdsl.runtime.model.quantized"
    torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    stored = file.getvalue().replace(f"c{type(state).__module__}\n".encode(), f"c{name}\n".encode())
    assert name.encode() in stored
    assert torch.equal(torch.load(io.BytesIO(stored), weights_only=True).float(), state.float())
