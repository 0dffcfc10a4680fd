"""Apply per-row weights to a loss that is already reduced, by scaling gradients in its autograd graph.

The gradient of a sum of per-row terms reaches the model through its per-row outputs. Multiplying row i of
that gradient by weight i weights every such term, whatever its formula, and leaves the other terms intact.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils._pytree import tree_leaves

from typicality.torch.transformers.layout import RowLayout

Edge = tuple[Any, int]  # an autograd node and the index of one of its forward outputs

# A term of only these operations and parameters is a penalty that does not depend on the batch.
PENALTY_OPERATIONS = frozenset({
    "Abs", "AccumulateGrad", "Add", "Cat", "Clone", "DDPSink", "Div", "LinalgVectorNorm", "Mean", "MseLoss",
    "Mul", "Neg", "Pow", "Sqrt", "Stack", "Sub", "Sum", "ToCopy", "View",
})  # fmt: skip
# A graph of only these is a cross-entropy, and skips the second backward pass over its logits.
CROSS_ENTROPY_OPERATIONS = frozenset(
    ["Add", "Clone", "DDPSink", "Div", "LogSoftmax", "Mul", "NllLoss", "Slice", "ToCopy", "View"]
)
ROUTER_OUTPUT_KEYS = ("router_logits", "label_mask")  # TRL's fused head has the second, and omits the first
MEAN_REDUCTION = 1  # ATen's code for reduction="mean"


class LossGraph:
    """The part of the autograd graph between `loss` and the per-row tensors in the model's `outputs`.

    Args:
        outputs: The result of each forward pass on the batch.
    """

    def __init__(self, loss: Tensor, outputs: list[Any], layout: RowLayout) -> None:
        self._loss = loss
        self._layout = layout
        per_row = [t for t in tree_leaves(outputs) if isinstance(t, Tensor) and layout.covers_tensor(t)]
        self._row_edges = {edge for tensor in per_row for edge in _get_edges(tensor)}
        # A router's load-balancing loss is a statistic of the whole batch, so it has no per-row weights.
        routed = [out for out in outputs if isinstance(out, Mapping) and out.keys() & ROUTER_OUTPUT_KEYS]
        self._batch_edges = {edge for output in routed for edge in _get_edges(output.get("aux_loss"))}
        self._inputs = self._collect_inputs((loss.grad_fn, loss.output_nr))
        self._used_edges = [edge for edge in self._inputs if edge in self._row_edges]

    def find_obstacle(self) -> str | None:
        """Return why `apply_weights` would be incorrect for this loss, or None if it is correct."""
        if not self._used_edges:
            return "it is not computed from model outputs whose first axis is the batch"
        uses_rows: dict[Edge, bool] = {}
        uses_parameters: dict[Edge, bool] = {}
        for edge in TopologicalSorter(self._inputs).static_order():
            inputs = self._inputs[edge]
            name = _get_operation(edge[0])
            uses_rows[edge] = edge in self._row_edges or any(uses_rows[source] for source in inputs)
            uses_parameters[edge] = any(uses_parameters[source] for source in inputs) or not uses_rows[edge]
            if inputs and uses_parameters[edge]:
                is_linear = len(inputs) == 1 or (name in ("Add", "Sub") and not _get_shape(edge))
                if name not in PENALTY_OPERATIONS or (uses_rows[edge] and not is_linear):
                    return f"a term reaches the parameters through {name}, bypassing per-row outputs"
        operations = {_get_operation(e[0]) for e, inputs in self._inputs.items() if inputs and uses_rows[e]}
        return None if operations <= CROSS_ENTROPY_OPERATIONS else self._find_row_coupling()

    def compute_gradient_scores(self) -> Tensor:
        """Return each row's squared gradient norm at the model's outputs, undoing a mean over the batch."""
        gradients = self._compute_gradients(self._loss, retain_graph=True)
        sums = [self._layout.sum_per_row("gradients", gradient.float().square()) for gradient in gradients]
        return torch.stack([part.to(self._loss.device) for part in sums]).sum(0) * self._layout.row_count**2

    def apply_weights(self, weights: Tensor) -> Tensor:
        """Weight row i by `weights[i]` in the backward pass. Return them with the divisor correction."""
        corrections: dict[Edge, Tensor] = {}
        for edge in self._inputs:
            if (correction := self._compute_divisor_correction(edge[0], weights)) is not None:
                corrections |= dict.fromkeys(self._collect_inputs(edge), correction)
        for edge, inputs in self._inputs.items():
            for source in self._row_edges.intersection(inputs):
                positions = [i for i, other in enumerate(edge[0].next_functions) if other == source]
                factors = weights * corrections.get(edge, 1)
                edge[0].register_hook(partial(_scale_rows, self._layout, positions, factors))
        return weights * next(iter(corrections.values()), 1)

    def _collect_inputs(self, root: Edge) -> dict[Edge, list[Edge]]:
        """Return the inputs of every edge from `root` down to the model's outputs and the parameters."""
        inputs: dict[Edge, list[Edge]] = {}
        pending = [root] if root[0] is not None else []
        while pending:
            if (edge := pending.pop()) not in inputs:
                node, position = edge
                sources = () if edge in self._row_edges or edge in self._batch_edges else node.next_functions
                if _get_operation(node) == "DDPSink":  # DDP passes all outputs through one identity node
                    sources = sources[position : position + 1]
                inputs[edge] = [source for source in sources if source[0] is not None]
                pending += inputs[edge]
        return inputs

    def _compute_divisor_correction(self, node: Any, weights: Tensor) -> Tensor | None:
        """A mean cross-entropy divides by its targets' class weights, which need the row weights too."""
        if _get_operation(node) not in ("NllLoss", "NllLoss2D") or node._saved_reduction != MEAN_REDUCTION:
            return None
        targets = self._layout.unflatten_values(node._saved_target)
        class_weights = node._saved_weight
        if targets is None:
            return None
        # Autograd reports a negative ignore_index as an unsigned 64-bit integer.
        ignore_index = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
        is_counted = targets != ignore_index
        counts = is_counted
        if class_weights is not None:
            counts = class_weights[targets.where(is_counted, 0)].where(is_counted, 0)
        counts = self._layout.sum_per_row("targets", counts).to(weights)
        return torch.nan_to_num(
            counts.sum() * weights.mean() / counts.dot(weights), nan=1, posinf=1, neginf=1
        )

    def _find_row_coupling(self) -> str | None:
        """In a sum of per-row terms, the gradient of the even rows does not depend on the odd rows."""
        try:
            gradients = self._compute_gradients(self._loss, create_graph=True)
            parts = [
                # Not a plain sum, which is constant for a softmax.
                self._sum_alternate_rows(g * torch.rand_like(g, generator=torch.Generator(g.device)), 0).cpu()
                for g in gradients
                if g.requires_grad
            ]
            if not parts:
                return None
            curvature = self._compute_gradients(torch.stack(parts).sum(), retain_graph=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"its second derivative, which shows whether rows interact, failed ({error})"
        is_coupled = any(self._sum_alternate_rows(part.abs() > 0, 1) for part in curvature)
        return "the term of one row depends on other rows of the batch" if is_coupled else None

    def _compute_gradients(self, value: Tensor, **options: Any) -> list[Tensor]:
        edges = [GradientEdge(*edge) for edge in self._used_edges]
        return [g for g in torch.autograd.grad(value, edges, allow_unused=True, **options) if g is not None]

    def _sum_alternate_rows(self, tensor: Tensor, first_row: int) -> Tensor:
        return self._layout.sum_per_row("gradients", tensor)[first_row::2].sum()


def _get_edges(tensor: Any) -> Iterator[Edge]:
    """Yield the tensor's edge and those before casts: Accelerate upcasts outputs after the model's loss."""
    edge = getattr(tensor, "grad_fn", None), getattr(tensor, "output_nr", 0)
    while edge[0] is not None:
        yield edge
        edge = edge[0].next_functions[0] if _get_operation(edge[0]) == "ToCopy" else (None, 0)


def _get_operation(node: Any) -> str:
    return _strip_node_name(type(node).__name__)


@cache
def _strip_node_name(name: str) -> str:
    return re.sub(r"^_|Backward\d*$", "", name)


def _get_shape(edge: Edge) -> list[int]:
    return list(edge[0]._input_metadata[edge[1]].shape)


def _scale_rows(
    layout: RowLayout, positions: list[int], factors: Tensor, gradients: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...]:
    scaled = list(gradients)
    for position in positions:
        if (gradient := scaled[position]) is not None:
            scaled[position] = (gradient * layout.broadcast_to(factors, gradient)).to(gradient.dtype)
    return tuple(scaled)
