"""Random inputs and labels for each head: tokens, images, sound, or tokens with an image."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from orthotrain import UsageError
from orthotrain_transformers import samples
from orthotrain_transformers.heads import labels_of
from orthotrain_transformers.library import (
    IGNORED,
    POSITION_COUNT,
    error_summary,
    forward_takes,
    pretrained,
    special_tokens,
    text_part,
)
from orthotrain_transformers.samples import MASK, Batch

LENGTHS = (29, 11, 22, 17)
LONG_SAMPLE = 384  # past 256, bf16 can't tell one position from the next
MAX_LOGITS = 2**26  # of one sample
IMAGE_SIZE = 64  # pixels, for a model that takes any size
WAVE_LENGTH = 6400  # values of sound, which make about 20 frames
FRAMES = 64  # of a spectrogram


def random_batch(model: Any, lengths: Sequence[int], seed: int) -> Batch:
    """Samples with unequal counts of labels, padded on the right, on the model's device.

    Models differ in the shape that they want of an image or a sound, so each is tried in turn.
    """
    name = type(pretrained(model)).__name__
    if labels_of(model) is None:
        raise UsageError(
            f"No batch can be made up for {name}, whose labels aren't of a kind that is known "
            "here. Build the model, and pass it to orthotrain.gate_model with a batch."
        )
    forms, errors = list(_media(model)), []
    for form in forms:
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(seed)
                made = [_sample(model, form, *one) for one in enumerate(lengths)]
                batch: Batch = _moved(samples.collate(model, made), pretrained(model).device)
                if len(forms) > 1:
                    with torch.no_grad():
                        samples.own_loss(copy.deepcopy(model).eval(), batch)
            return batch
        except Exception as error:  # a model may raise anything on inputs that it dislikes
            errors.append(error)
    raise UsageError(
        f"No batch can be made up for {name}, so pass one to orthotrain.gate_model. "
        f"{error_summary(errors[0])}"
    ) from errors[0]


def _moved(batch: Batch, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), batch)


def _media(model: Any) -> Iterator[Callable[[], Batch]]:
    """Each way to draw one sample's image or sound. The last is none, if tokens alone will do."""
    config, reads_text = pretrained(model).config, forward_takes(model, "input_ids")

    def normal(name: str, *shape: int, **others: Any) -> Callable[[], Batch]:
        return lambda: {name: torch.randn(shape), **others}

    for name in ("pixel_values", "pixel_values_videos"):
        if forward_takes(model, name):
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            size = _field(vision, "image_size", "crop_size") or IMAGE_SIZE
            sides = [*size][-2:] if isinstance(size, list | tuple) else [size, size]
            image = (_field(vision, "num_channels", "in_channels") or 3, *sides)
            if forward_takes(model, "image_grid_thw"):
                values = (
                    image[0] * vision.patch_size**2 * (_field(vision, "temporal_patch_size") or 1)
                )
                yield normal(name, 16, values, image_grid_thw=torch.tensor([[1, 4, 4]]))
            frames = _field(vision, "num_frames", "frames_per_clip") or 1
            for shape in (1, *image), (1, frames, *image):
                yield normal(name, *shape)
                if forward_takes(model, "image_sizes"):
                    yield normal(name, *shape, image_sizes=torch.tensor([sides]))
            break
    bins = _field(config, "input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    bins = bins or _field(getattr(config, "encoder_config", None), "num_mel_bins") or 80
    if forward_takes(model, "input_values") and not reads_text:
        yield normal("input_values", 1, WAVE_LENGTH)
        yield normal("input_values", 1, _field(config, "max_length") or FRAMES, bins)
    if forward_takes(model, "input_features") and not reads_text:
        yield normal("input_features", 1, bins, 2 * (_field(config, "max_source_positions") or 32))
        yield normal("input_features", 1, FRAMES, bins)
    if reads_text or not any(forward_takes(model, x) for x in ("pixel_values", "input_values")):
        yield dict


def _field(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _sample(model: Any, media: Callable[[], Batch], number: int, length: int) -> Batch:
    config, kind, sample = pretrained(model).config, labels_of(model), media()
    if forward_takes(model, "input_ids"):
        # These heads read the padding's own results, so their samples have one length.
        length = LENGTHS[1] if kind in ("span", "choice", "pairs") else length
        ids = _tokens(model, min(length, max_sample_length(model)) * (1 + (kind == "choice")))
        if isinstance(end := getattr(text_part(config), "eos_token_id", None), int) and (
            config.is_encoder_decoder or kind == "pairs"
        ):
            ids[:, -1] = end  # it is where their classifiers look
        ids = ids.view(1, 2, -1) if kind == "choice" else ids
        sample |= _with_image_tokens(model, ids, sample)
    return sample | _labels(model, sample, number, length)


def _with_image_tokens(model: Any, ids: Tensor, image: Batch) -> Batch:
    """The text's inputs, with a placeholder for each of the image's features."""
    inner, made = pretrained(model), {}
    token = _field(inner.config, "image_token_id", "image_token_index")
    if image and token is not None:
        with torch.no_grad():
            found = copy.deepcopy(inner).eval().get_image_features(**_moved(image, inner.device))
        features = getattr(found, "pooler_output", found)
        count = sum(x.numel() for x in features) // text_part(inner.config).hidden_size
        ids = torch.cat([ids[:, :1], torch.full((1, count), token), ids[:, 1:]], 1)
        names = (x for x in ("mm_token_type_ids", "token_type_ids") if forward_takes(model, x))
        made = {name: (ids == token).long() for name in names}
    return made | {"input_ids": ids, MASK: torch.ones_like(ids)}


def _labels(model: Any, sample: Batch, number: int, length: int) -> Batch:
    config = pretrained(model).config
    ids: Any = sample.get("input_ids")
    classes = getattr(config, "num_labels", 2)
    match labels_of(model):
        case "next":
            prompt = ids.shape[1] - min(length, ids.shape[1]) + 1 + number * length // 8
            return {"labels": ids.where(torch.arange(ids.shape[1]) >= prompt, IGNORED)}
        case "masked":
            return {"labels": ids.where(torch.randperm(ids.shape[1]) <= ids.shape[1] // 3, IGNORED)}
        case "tags":
            return {"labels": torch.randint(classes, ids.shape)}
        case "target":
            return {"labels": _tokens(model, length // 2)}
        case "transcript":
            return {"labels": _tokens(model, 1 + length // 8)}
        case "span":
            start, end = torch.randint(ids.shape[1], (2, 1)).sort(0).values
            return {"start_positions": start, "end_positions": end}
        case "pixels":
            return {"labels": torch.randint(classes, (1, *sample["pixel_values"].shape[-2:]))}
        case "boxes":
            boxes = 0.2 + 0.4 * torch.rand(1 + number, 4)
            return {
                "labels": [{"class_labels": torch.randint(classes, (1 + number,)), "boxes": boxes}]
            }
        case "patches":
            patches = (config.image_size // config.patch_size) ** 2
            return {"bool_masked_pos": torch.randperm(patches)[None] < patches // 2}
        case "pairs":
            return {"return_loss": True}
        case "choice":
            return {"labels": torch.randint(2, (1,))}
    if config.problem_type == "multi_label_classification":
        return {"labels": torch.randint(2, (1, classes)).float()}
    if config.problem_type == "regression" or classes == 1:
        return {"labels": torch.randn(1, classes).squeeze(1)}
    return {"labels": torch.randint(classes, (1,))}


def _text_config(model: Any) -> Any:
    config = text_part(pretrained(model).config)
    return config if hasattr(config, "vocab_size") else config.get_text_config(decoder=True)


def _tokens(model: Any, count: int) -> Tensor:
    """A row of tokens that have no special meaning."""
    text = _text_config(model)
    special = special_tokens(pretrained(model).config) | special_tokens(text)
    ordinary = torch.tensor([i for i in range(text.vocab_size) if i not in special])
    return ordinary[torch.randint(len(ordinary), (1, count))]


def max_sample_length(model: Any) -> int:
    """The most tokens that a random sample may have. It leaves spare positions for padding."""
    fields = vars(_text_config(model))
    limits = [v for k, v in fields.items() if POSITION_COUNT.fullmatch(k) and type(v) is int]
    limit = min((each for each in limits if each > 0), default=2 * LONG_SAMPLE)
    return min(
        LONG_SAMPLE, max(limit - 8, limit // 2), MAX_LOGITS // _text_config(model).vocab_size
    )
