"""Small real models. Each has one operator for each output; None in a shape is dynamic."""

import importlib.util
import os
import sys

import numpy as np
import pytest

MODULES = {"onnxruntime": "onnxruntime", "litert": "ai_edge_litert", "onert": "onert"}
ONERT_EXISTS = sys.platform == "linux" and sys.version_info < (3, 13)


def need(module):
    """Skip without `module`, unless this environment is meant to have it. It is not imported."""
    if importlib.util.find_spec(module) is None:
        if os.environ.get("TENSORS_NEED_RUNTIMES") and (module != "onert" or ONERT_EXISTS):
            pytest.fail(f"{module} is not installed")
        pytest.skip(f"{module} is not installed")


def onnx_model(inputs, outputs, optional=()):
    """Inputs are (name, dtype, shape); outputs add an operator and the names of its inputs."""
    need("onnx")
    from onnx import helper

    def value(name, dtype, shape, *_):
        kind = helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )
        return helper.make_value_info(
            name, helper.make_optional_type_proto(kind) if name in optional else kind
        )

    nodes = [
        helper.make_node(op, given, [name], **({"axis": 0} if op == "Concat" else {}))
        for name, _, _, op, given in outputs
    ]
    graph = helper.make_graph(
        nodes, "graph", [value(*each) for each in inputs], [value(*each) for each in outputs]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
    return model.SerializeToString()


def _schema(identifier):
    """Gives a class of the schema by its name."""
    if identifier == b"TFL3":
        need("ai_edge_litert")
        return vars(importlib.import_module("ai_edge_litert.schema_py_generated")).get
    need("circle_schema")
    package = "circle_schema.v0_10.circle"
    return lambda name: getattr(
        importlib.import_module(f"{package}.{name.removesuffix('T')}"), name
    )


def flat_model(identifier, inputs, outputs):
    """The same as .tflite or .circle. uint8 tensors are quantized, with a scale of a half."""
    schema = _schema(identifier)
    import flatbuffers

    def make(kind, **fields):
        made = schema(kind + "T")()
        vars(made).update(fields)
        return made

    def tensor(name, dtype, shape, *_):
        halves = make("QuantizationParameters", scale=[0.5], zeroPoint=[0])
        return make(
            "Tensor",
            name=name,
            type=getattr(schema("TensorType"), np.dtype(dtype).name.upper()),
            shape=[1 if size is None else size for size in shape],
            shapeSignature=[-1 if size is None else size for size in shape]
            if None in shape
            else None,
            quantization=halves if np.dtype(dtype) == "u1" else None,
        )

    names = [each[0] for each in inputs]
    codes, operators = [], []
    for index, (*_, op, given) in enumerate(outputs):
        op = {"Concat": "Concatenation"}.get(op, op)
        code = getattr(schema("BuiltinOperator"), op.upper())
        codes.append(make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code))
        operators.append(
            make(
                "Operator",
                opcodeIndex=index,
                inputs=[each if isinstance(each, int) else names.index(each) for each in given],
                outputs=[len(inputs) + index],
                builtinOptionsType=getattr(schema("BuiltinOptions"), op + "Options"),
                builtinOptions=make(op + "Options"),
            )
        )
    graph = make(
        "SubGraph",
        tensors=[tensor(*each) for each in (*inputs, *outputs)],
        inputs=list(range(len(inputs))),
        outputs=list(range(len(inputs), len(inputs) + len(outputs))),
        operators=operators,
    )
    model = make(
        "Model", version=3, buffers=[make("Buffer")], operatorCodes=codes, subgraphs=[graph]
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def build(suffix, inputs, outputs):
    if suffix == ".onnx":
        return onnx_model(inputs, outputs)
    return flat_model({".tflite": b"TFL3", ".circle": b"CIR0"}[suffix], inputs, outputs)


def adder(suffix, a=(2, 2), b=(2, 2), *, dtype="f4", result=None):
    inputs = [("a", dtype, a), ("b", dtype, b)]
    return build(suffix, inputs, [("sum", result or dtype, a, "Add", ["a", "b"])])
