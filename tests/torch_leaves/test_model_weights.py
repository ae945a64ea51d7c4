"""Weights go from a module or its state_dict to an algorithm, and back."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_leaves.plain_fed_avg import largest_difference

import fedcontract as fc

ModelWeights = fc.learning.models.ModelWeights
SPEC = (torch.float32, [None, 2]), (torch.int64, [None])


def build(seed, frozen=None, width=2):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, width))
    module[2].running_mean.normal_()
    if frozen is not None:
        module[frozen].requires_grad_(False)
    return module


def model_of(module):
    return fc.learning.models.from_torch_model(module, loss=nn.CrossEntropyLoss(), input_spec=SPEC)


@pytest.mark.parametrize("frozen_here", [None, 0, 1])
@pytest.mark.parametrize("frozen_there", [None, 0, 1])
def test_weights_reach_their_layers_whichever_are_frozen(frozen_here, frozen_there):
    source, target = build(0, frozen_here), build(1, frozen_there)
    ModelWeights.from_model(source).assign_weights_to(target)
    assert largest_difference(source, target) == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: build(1, width=3), r"3\.weight has shape \(3, 2\), not \(2, 2\)"),
        (lambda: build(1)[:3], "has 9 parameters and buffers, but 11 are given"),
    ],
)
@pytest.mark.parametrize("frozen", [None, 0])
def test_no_weight_is_assigned_if_one_does_not_fit(other, message, frozen):
    target = other()
    with pytest.raises(ValueError, match=message):
        ModelWeights.from_model(build(0, frozen)).assign_weights_to(target)
    assert largest_difference(target, other()) == 0


def test_weights_and_modules_share_no_memory():
    source, target = build(0, 0), build(1)
    weights = ModelWeights.from_model(source)
    weights.assign_weights_to(target)
    values = [*source.state_dict().values(), *target.state_dict().values()]
    for tensor in values + list(model_of(source).state_dict_of(weights).values()):
        tensor.zero_()
    weights.assign_weights_to(target)
    assert largest_difference(target, build(0)) == 0


def test_models_of_one_module_share_its_frozen_weights_until_they_change():
    module = nn.Sequential(nn.Linear(64, 64).requires_grad_(False))
    first, second = (ModelWeights.from_model(module).non_trainable[0] for _ in range(2))
    assert first is second
    module[0].weight.data.zero_()
    assert first.any() and not ModelWeights.from_model(module).non_trainable[0].any()


def test_a_state_dict_goes_into_a_process_and_comes_back():
    model, saved = model_of(build(0, 0)), build(1).state_dict()
    process = fc.learning.algorithms.build_fed_eval(model)
    state = process.set_model_weights(process.initialize(), model.to_weights(saved))
    found = model.state_dict_of(process.get_model_weights(state))
    torch.testing.assert_close(found, saved, rtol=0, atol=0)


def test_a_process_refuses_weights_with_other_layers_frozen():
    process = fc.learning.algorithms.build_fed_sgd(model_of(build(0, 0)))
    state, target = process.initialize(), build(2)
    with pytest.raises(Exception, match=r"other parameters frozen.*to_weights"):
        process.set_model_weights(state, ModelWeights.from_model(build(1, 1)))
    state = process.set_model_weights(state, ModelWeights.from_model(build(1, 0)))
    process.get_model_weights(state).assign_weights_to(target)
    assert largest_difference(target, build(1)) == 0


def test_a_state_dict_needs_one_name_of_a_tied_weight_and_no_unsaved_buffer():
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    module[1].weight = module[0].weight
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    model = model_of(module)
    weights = model.to_weights({"1.weight": np.eye(2)})
    np.testing.assert_equal(weights, ([np.eye(2)], [[1]]))
    assert weights.trainable[0].dtype == np.float32
    assert list(model.state_dict_of(weights)) == list(module.state_dict())
    with pytest.raises(ValueError, match="are tied, but differ"):
        model.to_weights({"0.weight": torch.eye(2), "1.weight": -torch.eye(2)})


def test_a_state_dict_that_does_not_fit():
    model, part = model_of(build(0)), {"3.bias": torch.ones(2)}
    with pytest.raises(ValueError, match=r"(?s)lacks 0\.weight.*strict=False"):
        model.to_weights(part)
    with pytest.raises(ValueError, match=r"has module\.3\.bias, which the module does not"):
        model.to_weights({"module.3.bias": torch.ones(2)}, strict=False)
    found = model.state_dict_of(model.to_weights(part, strict=False))
    torch.testing.assert_close(found, build(0).state_dict() | part)
