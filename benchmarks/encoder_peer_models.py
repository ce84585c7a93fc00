"""Converts a mean-pooled encoder for ONNX Runtime and OpenVINO, in fp32 and in int8."""

from pathlib import Path

import nncf
import openvino
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model


def mean(hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Plain(torch.nn.Module):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(model)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return mean(self.model(ids, mask, return_dict=False)[0], mask)


class FusedAttention(torch.autograd.Function):
    """ONNX Runtime's own op. Its optimizer does not find attention in what transformers exports."""

    @staticmethod
    def forward(_, x, weights, biases, mask, heads, relative_bias):
        return x.clone()  # only the shape matters in a trace

    @staticmethod
    def symbolic(graph, x, weights, biases, mask, heads, relative_bias):
        inputs = [x, weights, biases, mask]
        if relative_bias is not None:
            no_past = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
            inputs += [no_past, relative_bias]
        return graph.op("com.microsoft::Attention", *inputs, num_heads_i=heads).setType(x.type())


class Fused(Plain):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.weights, self.biases = torch.nn.ParameterList(), torch.nn.ParameterList()
        for layer in self.model.encoder.layer:
            qkv = [m for m in layer.attention.modules() if isinstance(m, torch.nn.Linear)][:3]
            self.weights.append(torch.cat([each.weight for each in qkv]).T.contiguous().detach())
            self.biases.append(torch.cat([each.bias for each in qkv]).detach())

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        encoder, heads = self.model.encoder, self.model.config.num_attention_heads
        x, lengths = self.model.embeddings(ids), mask.sum(1).int()
        is_mpnet = hasattr(encoder, "compute_position_bias")
        relative_bias = encoder.compute_position_bias(x[:1]) if is_mpnet else None
        for layer, *qkv in zip(encoder.layer, self.weights, self.biases, strict=True):
            attended, block = (
                FusedAttention.apply(x, *qkv, lengths, heads, relative_bias),
                layer.attention,
            )
            x = (
                block.LayerNorm(block.attn.o(attended) + x)
                if is_mpnet
                else block.output(attended, x)
            )
            x = layer.output(layer.intermediate(x), x)
        return mean(x, mask)


def convert(model: str, folder: Path, samples: list[dict]) -> None:
    example = torch.full((2, 9), 5), (torch.arange(9) < torch.tensor([[9], [4]])).long()
    axes = {name: {0: "texts", 1: "tokens"} for name in ("ids", "mask")}
    fp32 = str(folder / "fp32.onnx")
    torch.onnx.export(
        Fused(model).eval(),
        example,
        fp32,
        input_names=[*axes],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    fusions = FusionOptions("bert")  # of the norms and GELU
    fusions.enable_embed_layer_norm = False  # that one would take the lengths for a mask
    optimize_model(fp32, "bert", optimization_options=fusions, opt_level=0).save_model_to_file(fp32)
    quantize_dynamic(
        fp32, folder / "int8.onnx", per_channel=True, extra_options={"DefaultTensorType": 1}
    )

    graph = openvino.convert_model(Plain(model).eval(), example_input=example)
    openvino.save_model(graph, folder / "fp32.xml", compress_to_fp16=False)
    data, kind = nncf.Dataset(samples), nncf.ModelType.TRANSFORMER
    openvino.save_model(nncf.quantize(graph, data, model_type=kind), folder / "static-int8.xml")
    openvino.save_model(nncf.compress_weights(graph), folder / "dynamic-int8.xml")
