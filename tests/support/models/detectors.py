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


def save_tiny(kind, folder, *, steady=False):
    """A model of any family but DETR. Between them, they have every kind of image processor.

    Random weights magnify rounding, in the library's own fp16 too. A `steady` model has every place as a query, so
    that no near tie decides which are, and its layers have less gain.
    """
    torch.manual_seed(0)
    edges = {"shortest_edge": 96, "longest_edge": 160}
    if kind == "conditional_detr":
        config = transformers.ConditionalDetrConfig(
            backbone_config=tiny_resnet(), num_queries=30, **tiny_transformer(), **LABELS
        )
        processor = transformers.ConditionalDetrImageProcessor(size={"max_height": 96, "max_width": 128})
    elif kind == "yolos":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        config = transformers.YolosConfig(image_size=[96, 160], num_detection_tokens=20, **sizes, **LABELS)
        processor = transformers.YolosImageProcessor(size=edges, image_mean=[0.5] * 3, image_std=[0.4] * 3, resample=3)
    elif kind in ("rf_detr", "lw_detr"):
        config, processor = tiny_windowed(kind)
        config.num_queries = {"rf_detr": 48, "lw_detr": 204}[kind] if steady else config.num_queries
    elif kind.startswith("deformable_detr"):
        config = tiny_deformable(two_stage=kind.endswith("two_stage"))
        processor = transformers.DeformableDetrImageProcessor(size=edges)
    elif kind == "dab_detr":
        sizes = tiny_transformer() | {"decoder_layers": 2}
        config = transformers.DabDetrConfig(
            backbone_config=tiny_resnet(), num_queries=30, hidden_size=sizes.pop("d_model"), **sizes, **LABELS
        )
        processor = transformers.ConditionalDetrImageProcessor(size=edges)
    elif kind == "table_transformer":
        config = transformers.TableTransformerConfig(
            backbone_config=tiny_resnet(), num_queries=20, **tiny_transformer(), **LABELS
        )
        processor = transformers.DetrImageProcessor(size={"longest_edge": 128})
    elif kind.startswith("deimv2"):
        sizes = tiny_real_time("d_fine") | ({"num_queries": 252} if steady else {})
        if kind.endswith("dinov3"):
            layers = tiny_vit(3) | {"intermediate_size": 32, "out_indices": [1, 2, 3], "num_register_tokens": 4}
            sizes |= {"backbone_config": transformers.DINOv3ViTConfig(**layers), "encoder_has_trailing_conv": False}
        config = transformers.Deimv2Config(**sizes, depth_mult=0.34, **LABELS)
        processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 128})
    else:
        config = transformers.AutoConfig.for_model(
            kind, **tiny_real_time(kind) | ({"num_queries": 252} if steady else {}), **LABELS
        )
        padded = {"size": {"max_height": 96, "max_width": 96}, "do_pad": True, "pad_size": {"height": 96, "width": 128}}
        sizing = padded if kind == "rt_detr_v2" else {"size": {"height": 96, "width": 128}}
        processor = transformers.RTDetrImageProcessor(**sizing)
    model = enliven(transformers.AutoModelForObjectDetection.from_config(config), gain=0.7 if steady else 1)
    if steady and kind in ("rf_detr", "lw_detr"):  # these give each rank its own query, so the order would matter too
        for table in (model.model.query_feat, model.model.reference_point_embed):
            table.weight.data[1:] = table.weight.data[0]
    calibrate(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def tiny_real_time(kind):
    stages = {"hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "out_indices": [2, 3, 4], "embedding_size": 8}
    backbone = transformers.RTDetrResNetConfig(layer_type="basic", **stages)
    if kind == "d_fine":
        widths = {"stage_in_channels": [8, 8, 16, 16], "stage_out_channels": [8, 16, 16, 16]}
        blocks = {"stage_mid_channels": [8] * 4, "stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4}
        backbone = transformers.HGNetV2Config(stem_channels=[3, 8, 8], **stages, **widths, **blocks)
    channels = {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    return {"backbone_config": backbone, "num_queries": 20, **channels, **tiny_transformer(), "decoder_layers": 2}


def tiny_windowed(kind):
    """RF-DETR stretches, as its real checkpoints do. LW-DETR pads, as after fine-tuning, and has two levels."""
    heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "c2f_num_blocks": 1, "group_detr": 2}
    sizes |= heads | LABELS | {"num_queries": 8}
    layers = tiny_vit(3) | {"mlp_ratio": 1, "out_indices": [2, 3]}
    if kind == "rf_detr":
        backbone = transformers.RfDetrDinov2Config(**layers, patch_size=16, num_windows=2, image_size=80)
        processor = transformers.RfDetrImageProcessor(size={"height": 96, "width": 128})
        return transformers.RfDetrConfig(backbone_config=backbone, **sizes), processor
    backbone = transformers.LwDetrViTConfig(**layers, num_windows=4, window_block_indices=[0], cae_init_values=1.0)
    processor = transformers.DeformableDetrImageProcessor(
        size={"max_height": 96, "max_width": 128}, pad_size={"height": 96, "width": 128}
    )
    return transformers.LwDetrConfig(backbone_config=backbone, projector_scale_factors=[2.0, 0.5], **sizes), processor


def tiny_deformable(*, two_stage):
    stages = {"two_stage": two_stage, "with_box_refine": two_stage, "two_stage_num_proposals": 30}
    sizes = tiny_transformer() | {"d_model": 64, "num_queries": 30, "num_feature_levels": 3, "decoder_layers": 2}
    return transformers.DeformableDetrConfig(backbone_config=tiny_resnet("stage1"), **stages, **sizes, **LABELS)


def tiny_vit(layers):
    return {"hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 2}


def tiny_resnet(*more_stages):
    return transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[16, 32],
        depths=[1, 1],
        layer_type="basic",
        out_features=[*more_stages, "stage2"],
    )


def tiny_transformer():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    return {"d_model": 32} | {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}


def calibrate(model, size_hw=(96, 128)):
    """Gives each batch norm the statistics of its real input, so that the image's signal survives a deep network."""

    def fit(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)) + inputs[0].var())  # no channel magnifies rounding
        norm.weight.uniform_(0.7, 1.3)

    norms = [module for module in model.modules() if hasattr(module, "running_var")]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    with torch.no_grad():
        model(torch.nn.functional.interpolate(torch.rand(4, 3, 4, 4), size_hw, mode="bilinear"))
    for hook in hooks:
        hook.remove()
    return model


def _is_table(name, tensor):
    return tensor.ndim == 2 or name.endswith(("_tokens", "position_embeddings"))


def enliven(model, gain=1.4):
    """As initialised, a model gives every query and every image nearly the same answer, which would hide faults."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.7, 1.4)
            elif name.endswith("running_mean"):
                tensor.normal_(0, 0.2)
            elif "embed" in name and "bbox" not in name and "class" not in name and _is_table(name, tensor):
                tensor.normal_(0, 1)
            elif name.endswith("weight") and tensor.ndim >= 2:
                tensor.normal_(0, gain * tensor[0].numel() ** -0.5)
    return model.eval()
