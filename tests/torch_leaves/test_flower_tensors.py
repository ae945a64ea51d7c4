"""Flower's records and parameters take PyTorch's tensors, also those that NumPy cannot."""

import ml_dtypes
import torch

import fedcontract as fc
from fedcontract.flower import common


def test_a_bfloat16_state_dict_comes_back():
    state = torch.nn.BatchNorm1d(2, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(common.ArrayRecord(state).to_torch_state_dict(), state)
    arrays = common.parameters_to_ndarrays(common.ndarrays_to_parameters(state.values()))
    assert arrays[0].dtype == ml_dtypes.bfloat16
    fc.testing.assert_values_equal(arrays, list(state.values()))


def test_pytorch_reads_an_array_whole():
    state = torch.nn.BatchNorm1d(2).state_dict()
    copies = {key: torch.tensor(x) for key, x in common.ArrayRecord(state).items()}
    torch.testing.assert_close(copies, dict(state))


def test_a_state_dict_shares_no_memory_with_its_record():
    record = common.ArrayRecord({"weight": torch.ones(3)})
    record.to_torch_state_dict()["weight"].zero_()
    assert record["weight"].tolist() == [1, 1, 1]
