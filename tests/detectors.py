"""Small, randomly initialised models of the real architectures."""

import torch
import transformers

CLASS_NAMES = {0: "cat", 1: "dog", 2: "traffic light", 3: "café", 4: '<b>"bold"</b> [/red]'}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LABELS = {"id2label": CLASS_NAMES, "label2id": {name: index for index, name in CLASS_NAMES.items()}}


def save_tiny_detr(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.DetrConfig(backbone_config=tiny_resnet(), num_queries=20, **tiny_transformer(), **LABELS)
    enliven(transformers.DetrForObjectDetection(config)).save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 160}).save_pretrained(folder)
    return folder


def tiny_resnet():
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )


def tiny_transformer():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    return {"d_model": 32} | {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}


def enliven(model, gain=1.4):
    """As initialised, a model gives every query and every image nearly the same answer, which would hide faults."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.7, 1.4)
            elif name.endswith("running_mean"):
                tensor.normal_(0, 0.2)
            elif "embed" in name and tensor.ndim == 2 and "bbox" not in name and "class" not in name:
                tensor.normal_(0, 1)
            elif name.endswith("weight") and tensor.ndim >= 2:
                tensor.normal_(0, gain * tensor[0].numel() ** -0.5)
    return model.eval()
