"""Which graphs call the same kernels for all tensors of given shapes, also while they are taped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedcontract.torch.stored import ops, shapes
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node
from fedcontract.types.parts import Array

# Which kernels they call follows from the shapes of their arguments, whatever the values.
FAMILIES = """
    __and__ __or__ abs adaptive_avg_pool1d adaptive_avg_pool2d add addmm alias any argmax avg_pool1d
    avg_pool2d batch_norm binary_cross_entropy_with_logits bmm broadcast_tensors cat chunk clamp
    clone contiguous conv1d conv2d cross_entropy_loss detach div dropout elu embedding eq exp expand
    feature_dropout flatten ge gelu group_norm gru gt hardsigmoid hardswish hardtanh l1_loss
    layer_norm le leaky_relu linear log log_softmax lstm lt masked_fill matmul max_pool1d max_pool2d
    mean mm mse_loss mul ne neg new_full new_zeros nll_loss_nd ones_like permute pow relu repeat
    reshape rsqrt rsub scaled_dot_product_attention select sigmoid silu slice softmax split sqrt
    squeeze stack sub sum t tanh to transpose unbind unflatten unsqueeze view where zeros zeros_like
""".split()  # noqa: SIM905
_OWN = (ops.CONSTANT, ops.GRADIENTS, ops.SEED)
_PRODUCTS = ("matmul", "scaled_dot_product_attention")
# These choose among kernels, and a recording keeps the choice.
_SETTINGS = (
    torch.get_default_dtype,
    torch.get_num_threads,
    torch._C._get_mkldnn_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_math_sdp_enabled,
)


def settings() -> tuple[object, ...]:
    """What must be as it was for a recording, besides the shapes."""
    return tuple([read() for read in _SETTINGS])


def obstacles(graph: Graph, inputs: Sequence[Tensor], constants: Sequence[Array]) -> Iterator[str]:
    """What keeps a graph from being replayed at the shapes of these inputs."""
    for node in graph.nodes:
        op = node.op
        is_about_sizes = op.is_about_sizes and op.name != ops.FAIL
        if not (op.family in FAMILIES or op.name in _OWN or is_about_sizes):
            yield f"It calls {op.family}."
        elif _sums_a_selection(node):
            yield f"On a tape, {op.family} would add in another order."
    seeds = [x for node in graph.nodes if node.op.name == ops.SEED for x in node.inputs()]
    if seeds and (len(seeds) > 1 or graph.needs_seed):
        yield "It draws from more than one seed."
    if seeds and (seeds[0] >= graph.inputs or Flow(graph).is_written(seeds[0])):
        yield "It computes its seed."
    if products := [node for node in graph.nodes if node.op.family in _PRODUCTS]:
        specs = shapes.of_values(graph, inputs, constants)
        for node in products:
            factors = [
                specs[x].shape for x in node.inputs("self", "other", "query", "key", "value")
            ]
            if len({shape[0] for shape in factors if len(shape) == 3}) > 1:
                yield f"On a tape, {node.op.family} would broadcast with another kernel."


def _sums_a_selection(node: Node) -> bool:
    """PyTorch sums what a mask selects. Under any dispatch mode, it sums with zeros in between.

    The bits agree for some batches, so to check a recording would not be enough.
    """
    if node.op.family == "cross_entropy_loss":
        return bool(node.inputs("weight") and node.arguments.get("label_smoothing"))
    return node.op.family == "masked_fill" and bool(node.inputs("value"))
