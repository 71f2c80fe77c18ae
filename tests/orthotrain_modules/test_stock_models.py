"""No false alarm on small models of timm, diffusers and Transformers, where they are installed."""

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss

from orthotrain import Subject, gate_model


def from_timm(name, **sizes):
    model = pytest.importorskip("timm").create_model(name, num_classes=5, **sizes)
    batch = torch.randn(2, 3, 32, 32), torch.randint(5, (2,))
    return Subject(model, batch, lambda model, x: cross_entropy(model(x[0]).float(), x[1]))


def from_diffusers(name, inputs=(), **sizes):
    diffusers = pytest.importorskip("diffusers")
    scheduler = diffusers.DDPMScheduler()

    def loss(model, batch):
        images, others = batch
        noise, steps = torch.randn_like(images), torch.randint(1000, (len(images),))
        found = model(scheduler.add_noise(images, noise, steps), steps, **others).sample
        return mse_loss(found.float(), noise)

    batch = torch.randn(2, 3, 8, 8), {name: torch.randint(10, (2,)) for name in inputs}
    return Subject(getattr(diffusers, name)(sample_size=8, **sizes), batch, loss)


def from_transformers(model_type, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, num_labels=5, image_size=32, **sizes)
    model = transformers.AutoModelForImageClassification.from_config(config)
    batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(5, (2,))}
    switches = [
        "autocast",
        "micro_batches",
        *["checkpoint"] * model.supports_gradient_checkpointing,
    ]
    return Subject(model, batch, switches=switches)


SWIN = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
STOCK = {
    "timm-convnext": lambda: from_timm("convnext_atto", depths=[1] * 4, dims=[8, 16, 16, 32]),
    "timm-swinv2": lambda: from_timm("swinv2_tiny_window8_256", img_size=32, **SWIN),
    "timm-vit": lambda: from_timm(
        "vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2
    ),
    "diffusers-unet": lambda: from_diffusers(
        "UNet2DModel",
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "diffusers-dit": lambda: from_diffusers(
        "DiTTransformer2DModel",
        ["class_labels"],
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=3,
        num_layers=2,
        num_embeds_ada_norm=10,
    ),
    "transformers-convnext": lambda: from_transformers(
        "convnext", hidden_sizes=[16, 32], depths=[1, 1], num_stages=2
    ),
    "transformers-swinv2": lambda: from_transformers("swinv2", **SWIN),
    "transformers-vit": lambda: from_transformers(
        "vit", hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("seed", range(10))
def test_a_stock_model_raises_no_false_alarm(name, seed):
    torch.manual_seed(seed)
    report = gate_model(STOCK[name](), seed=seed, level="brief")
    assert not report.failed, report.explain()
    assert not {"batch=as given", "micro_batches", "autocast=fp16"} & report.not_checked.keys()
