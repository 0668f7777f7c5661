"""PyTorch networks with seeded weights that are able to show a fault."""

from collections.abc import Callable
from functools import partial

import torch

from .catalog import input_names, random_batch


class Encoder(torch.nn.Module):
    """A BERT encoder that returns every token's hidden state, as all-MiniLM-L6-v2's ONNX file does."""

    def __init__(self, width: int, layers: int, heads: int) -> None:
        import transformers  # takes seconds, which the image models need not pay

        super().__init__()
        config = transformers.BertConfig(
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=4 * width,
            initializer_range=width**-0.5,  # as in trained weights; the default leaves attention almost uniform
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden = self.bert.embeddings(input_ids=ids)
        bias = (1 - mask[:, None, None, :].to(hidden.dtype)) * torch.finfo(hidden.dtype).min
        return self.bert.encoder(hidden, attention_mask=bias)[0]


def vision(name: str, **options: int) -> torch.nn.Module:
    import torchvision

    return getattr(torchvision.models, name)(**options)


def vit(width: int, heads: int) -> torch.nn.Module:
    sizes = {"num_layers": 12, "num_heads": heads, "hidden_dim": width, "mlp_dim": 4 * width}
    return vision("VisionTransformer", image_size=224, patch_size=16, **sizes)


BUILDERS: dict[str, Callable[[], torch.nn.Module]] = {
    "minilm": partial(Encoder, 384, 6, 12),
    "bert_half": partial(Encoder, 768, 6, 12),  # half of BERT base, as DistilBERT is
    "bert_medium": partial(Encoder, 512, 8, 8),
    "bert_mini": partial(Encoder, 256, 4, 4),
    "bert_small": partial(Encoder, 512, 4, 8),
    "vit_m_16": partial(vit, 512, 8),
    "vit_s_16": partial(vit, 384, 6),
    "vit_ti_16": partial(vit, 192, 3),
}


def build(name: str) -> torch.nn.Module:
    """One of the catalog's networks, the same on every call."""
    torch.manual_seed(0)
    module = BUILDERS.get(name, partial(vision, name))()
    return randomise(module, [torch.from_numpy(array) for array in random_batch(input_names(name), 8, 0).values()])


@torch.no_grad()
def randomise(module: torch.nn.Module, inputs: list[torch.Tensor]) -> torch.nn.Module:
    """Draw every parameter that starts as a constant, then calibrate batch norm on `inputs`."""
    for name, parameter in module.named_parameters():
        if parameter.min() != parameter.max():
            continue
        if parameter.max() != 0:  # a gain
            parameter.normal_(1, 0.1)
        elif parameter.ndim == 2 and name.endswith("weight"):  # a head that starts at zero
            parameter.normal_(0, parameter.shape[1] ** -0.5)
        else:
            parameter.normal_(0, 0.1)

    module.eval()
    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.fill_(1)
        norm.bias.normal_(0.5, 0.2)  # with zero biases, half precision's rounding alone passes 1e-2
        norm.momentum = 1.0
        norm.train()
    if norms:
        module(*inputs)
    return module.eval()
