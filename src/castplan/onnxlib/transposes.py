"""Hides the transposes that ONNX Runtime fuses wrongly into a product."""

import onnx_ir as ir


def part_transposes_from_matmuls(graph: ir.Graph) -> None:
    for node in [node for node in graph.all_nodes() if node.op_type == "Transpose" and "perm" in node.attributes]:
        order, value = node.attributes["perm"].as_ints(), node.outputs[0]
        # ONNX Runtime 1.23 takes any transpose beside a Gemm for a real one.
        if list(order) == [0, 1]:
            node.op_type = "Identity"
            del node.attributes["perm"]
        # ONNX Runtime crashes while loading a transpose of the batch axis that reaches a matmul through a cast, and
        # adds such casts itself on x86 (onnxruntime issue 28392). A Concat of one tensor hides the pattern. A reshape
        # would be removed where the sizes are fixed.
        uses = [use for use in value.uses() if _reaches_matmul(use.node)]
        if len(order) > 2 and order[0] == 1 and uses:
            same = ir.node("Concat", [value], {"axis": 0}, name=f"{value.name}/parted")
            same.outputs[0].name, same.outputs[0].type, same.outputs[0].shape = same.name, value.type, value.shape
            node.append(same)
            for reader, position in uses:
                reader.replace_input_with(position, same.outputs[0])


def _reaches_matmul(reader: ir.Node) -> bool:
    return reader.op_type == "MatMul" or (reader.op_type == "Cast" and any(map(_reaches_matmul, reader.successors())))
