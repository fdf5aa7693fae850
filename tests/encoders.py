"""Tiny timm models with random weights, saved as `local-dir:` wants them."""

import torch

VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 2}


def save_encoder(folder, seed=0, **configuration):
    import timm
    from timm.models._hub import save_for_hf

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="avg", **VIT)
        torch.nn.init.normal_(model.pos_embed)
        for layer in model.blocks[0].mlp.fc1, model.blocks[0].mlp.fc2:  # so that a patch's place matters
            torch.nn.init.normal_(layer.weight, std=0.5)
    model.pretrained_cfg |= {"input_size": (3, 16, 16), "crop_pct": 1.0, "num_classes": 0} | configuration
    folder.mkdir(parents=True, exist_ok=True)
    save_for_hf(model, str(folder), model_args=VIT | {"global_pool": "avg"}, safe_serialization=True)
    return f"local-dir:{folder}"
