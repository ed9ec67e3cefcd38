"""Rewrites an exported PyTorch graph to make fewer trips through GPU memory."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

import dalidet.programs.kernels  # noqa: F401 - registers the operators

aten, ours = torch.ops.aten, torch.ops.dalidet
_RELUS = (aten.relu.default, aten.relu_.default)
_ADDS = (aten.add.Tensor, aten.add_.Tensor)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_ASSERTIONS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)


def fuse(module: GraphModule) -> None:
    """In place. Convolutions run channels-last, and take their bias, shortcut and ReLU with them."""
    graph = module.graph
    masks: dict[Node, Node] = {}
    for node in list(graph.nodes):
        if node.target in _ASSERTIONS:
            graph.erase_node(node)
    for node in list(graph.nodes):
        if node.target in _RELUS:
            _fuse_relu(node)
        elif node.target is aten.grid_sampler.default:
            _sample_rows(node)
        elif node.target is aten.scaled_dot_product_attention.default:
            _keep_attention(node, masks)
        elif _is_half_floor_division(node):
            replace([node], floor_divided, node.args)
        elif node.target in _VIEWS:
            node.target = aten.reshape.default  # traced on contiguous tensors, run on channels-last ones
    graph.eliminate_dead_code()
    module.recompile()
    for weight in (*module.parameters(), *module.buffers()):
        if weight.ndim == 4:  # `Module.to` would also try those of rank 5, and fail
            weight.data = weight.data.to(memory_format=torch.channels_last)


def arguments_of(node: Any) -> dict[str, Any]:
    """By name, with the defaults."""
    schema = node.target._schema.arguments
    given = dict(zip((one.name for one in schema), node.args, strict=False)) | node.kwargs
    return {one.name: given.get(one.name, one.default_value) for one in schema}


def _is_half_floor_division(node: Node) -> bool:
    is_floor = node.target is aten.floor_divide.default or node.kwargs.get("rounding_mode") == "floor"
    return bool(is_floor and node.meta["val"].dtype == torch.float16)


def floor_divided(dividend: Tensor, divisor: Tensor | float) -> Tensor:
    """In float32. For an fp16 `arange`, as in DETR's positions, PyTorch 2.14 writes a kernel that does not compile."""
    return torch.div(dividend.float(), divisor, rounding_mode="floor").half()


def _sample_rows(node: Any) -> None:
    features, grid, *options = node.args
    if options == [0, 0, False] and grid.meta["val"].dtype == torch.float32:  # bilinear, with zeros outside
        is_widened = features.target is aten.to.dtype  # the kernel does that as it reads
        replace([node], sample_rows, (features.args[0] if is_widened else features, grid))


def sample_rows(features: Tensor, grid: Tensor) -> Tensor:
    rows: Tensor = ours.sample(features.permute(0, 2, 3, 1).contiguous(), grid.contiguous())
    return rows.permute(0, 3, 1, 2)


def _fuse_relu(relu: Node) -> None:
    source: Any = relu.args[0]
    if _is_lone_convolution(source):
        replace([relu, source], ours.convolution_relu.default, _convolution(source, None))
    elif only_used(source, (aten.linear.default,)) and len(source.args) == 3 and source.args[2] is not None:
        replace([relu, source], ours.linear_relu.default, source.args)
    elif only_used(source, _ADDS) and not source.kwargs:
        for branch, shortcut in (source.args, source.args[::-1]):
            if _is_lone_convolution(branch) and alike(shortcut, branch):
                _move_bias(shortcut, branch)
                replace([relu, source, branch], ours.convolution_relu.default, _convolution(branch, shortcut))
                return


def _convolution(node: Node, shortcut: Any) -> tuple[Any, ...]:
    given = arguments_of(node)
    return (
        given["input"],
        given["weight"],
        given["bias"],
        shortcut,
        given["stride"],
        given["padding"],
        given["dilation"],
    )


def _move_bias(shortcut: Any, branch: Any) -> None:
    """A projection shortcut would add its bias in a slow pass of its own; the other branch adds it for free."""
    if not _is_lone_convolution(shortcut):
        return
    if all(len(node.args) > 2 and isinstance(node.args[2], Node) for node in (shortcut, branch)):
        with branch.graph.inserting_before(max(shortcut, branch).next):
            both = branch.graph.call_function(aten.add.Tensor, (branch.args[2], shortcut.args[2]))
        branch.update_arg(2, both)
        shortcut.update_arg(2, None)


def _keep_attention(node: Node, masks: dict[Node, Node]) -> None:
    """Also turns a boolean mask into numbers once, where every layer would do it again."""
    given = arguments_of(node)
    mask, query = given["attn_mask"], given["query"].meta["val"]
    if given["is_causal"] or given["enable_gqa"] or query.ndim != 4:
        return
    if mask is not None and mask.meta["val"].dtype == torch.bool and mask not in masks:
        with node.graph.inserting_before(node):
            masks[mask] = node.graph.call_function(additive_mask, (mask, query.dtype))
    tensors = (given["query"], given["key"], given["value"], masks.get(mask, mask))
    replace([node], ours.attention.default, (*tensors, given["scale"]))


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    blocked = torch.full(mask.shape, torch.finfo(dtype).min, dtype=dtype, device=mask.device)
    return blocked.masked_fill(mask, 0)


def only_used(node: Any, targets: tuple[Any, ...]) -> bool:
    return isinstance(node, Node) and node.target in targets and len(node.users) == 1


def _is_lone_convolution(node: Any) -> bool:
    """Without groups, for which cuDNN's fused kernels are slow."""
    return only_used(node, (aten.conv2d.default,)) and arguments_of(node)["groups"] == 1


def alike(first: Any, second: Node) -> bool:
    """In type, and in every length that is not free: the export has shown that the free ones fit."""
    if not isinstance(first, Node):
        return False
    one, other = first.meta["val"], second.meta["val"]
    if (one.dtype, one.ndim) != (other.dtype, other.ndim):
        return False
    lengths = zip(one.shape, other.shape, strict=True)
    return all(statically_known_true(a == b) or not (isinstance(a, int) or isinstance(b, int)) for a, b in lengths)


def replace(nodes: list[Any], function: Any, arguments: tuple[Any, ...]) -> None:
    graph = nodes[0].graph
    with graph.inserting_before(nodes[0]):
        fused = graph.call_function(function, arguments)
    fused.meta = nodes[0].meta
    nodes[0].replace_all_uses_with(fused)
    for node in nodes:
        graph.erase_node(node)
