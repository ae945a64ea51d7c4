"""PyTorch can write to a read-only array. No round or checkpoint then goes on in silence."""

import numpy as np
import pytest
import torch
from frozen_run import DATA, build, run, tables

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")


@pytest.mark.parametrize(
    "write", [torch.Tensor.neg_, lambda x: x[5].add_(1), lambda x: x[-1].add_(1)]
)
def test_the_next_round_refuses_it_and_a_new_process_is_right(write):
    frozen, data = tables(3, 2**12 + 6), list(DATA.values())

    def after_a_round(process):
        return process.next(process.initialize(), data).state

    state = after_a_round(process := build(frozen))
    write(torch.from_numpy(state.global_model_weights.non_trainable[1]))
    with pytest.raises(ValueError, match=r"(?s)changed in place.*torch\.tensor"):
        process.next(state, data)
    found = after_a_round(build(frozen)).global_model_weights.non_trainable
    assert all(map(np.array_equal, found, frozen))


def test_it_is_not_saved_under_its_old_hash(tmp_path):
    def write(weights):
        torch.from_numpy(weights.non_trainable[1]).zero_()
        return {}

    with pytest.raises(ValueError, match="changed in place"):
        run(tmp_path, 1, build(tables(5)), central_evaluation=write)
    assert not list(tmp_path.glob("*.ckpt"))
