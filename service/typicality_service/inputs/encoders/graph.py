"""Construction of an ONNX graph from numpy weights, without torch."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

OPSET_VERSION = 21
IR_VERSION = 10


class GraphBuilder:
    """A float32 graph with one input, which is named "input", and one output."""

    def __init__(self, input_shape: list[int]) -> None:
        self._input = onnx.helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, input_shape)
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_node(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input is a name or a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"{operator}_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def build_model(self, output: str) -> Any:
        """Return the `onnx.ModelProto` that computes `output`, a matrix with one row per input row."""
        output_info = onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, [None, None])
        graph = onnx.helper.make_graph(self._nodes, "encoder", [self._input], [output_info], self._constants)
        opsets = [onnx.helper.make_opsetid("", OPSET_VERSION)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def _add_constant(self, value: ArrayLike) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name
