"""Transformers' heads: the classes that each name stands for, and what their labels mean."""

import inspect
import re
from functools import cache
from typing import Any, Literal

from transformers.models.auto import modeling_auto

from orthotrain_transformers.library import pretrained

# Each head's name, with Transformers' tables of its classes. A type's default is its first head.
HEADS = {
    "speech": ("SPEECH_SEQ_2_SEQ",),
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM",),
    "masked": ("MASKED_LM",),
    "causal": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
    "image_text": ("IMAGE_TEXT_TO_TEXT",),
    "ctc": ("CTC",),
    "contrastive": ("ZERO_SHOT_IMAGE_CLASSIFICATION",),
    "image": ("IMAGE_CLASSIFICATION",),
    "audio": ("AUDIO_CLASSIFICATION",),
    "video": ("VIDEO_CLASSIFICATION",),
    "segmentation": ("SEMANTIC_SEGMENTATION",),
    "detection": ("OBJECT_DETECTION",),
    "masked_image": ("MASKED_IMAGE_MODELING",),
    "classifier": ("SEQUENCE_CLASSIFICATION",),
    "tokens": ("TOKEN_CLASSIFICATION",),
    "qa": ("QUESTION_ANSWERING",),
    "choice": ("MULTIPLE_CHOICE",),
}

Labels = Literal[
    "next",  # the input's own tokens, which the model shifts
    "masked",  # some of the input's own tokens
    "tags",  # a class for each token
    "target",  # a sequence for the decoder to write
    "transcript",  # a sequence that CTC aligns
    "class",
    "choice",
    "span",
    "pixels",  # a class for each pixel
    "boxes",
    "patches",  # those to hide, and to restore
    "pairs",  # none: each text is to be matched with its image, among the batch's
]
_BY_NAME: dict[str, Labels] = {
    r"For(Sequence|Image|Audio|Video)Classification|ForNextSentencePrediction": "class",
    r"ForMaskedLM|(XLM|Flaubert)WithLMHeadModel": "masked",
    r"ForTokenClassification": "tags",
    r"ForCTC": "transcript",
    r"ForMultipleChoice": "choice",
    r"(?<!Blip)ForQuestionAnswering": "span",
    r"ForSemanticSegmentation": "pixels",
    r"ForObjectDetection": "boxes",
    r"ForMaskedImageModeling": "patches",
}
_WRITES = r"ForCausalLM|LMHead|ForConditionalGeneration|Decoder$"


def classes_of(head: str) -> dict[str, str]:
    """The name of the head's class, for each model type that has one."""
    found: dict[str, str] = {}
    for table in HEADS[head]:
        classes = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES", {})  # some are recent
        for model_type, names in classes.items():
            found.setdefault(model_type, names if isinstance(names, str) else names[0])
    return found


def labels_of(model: Any) -> Labels | None:
    """What the model's labels mean, or None for a head that isn't known here."""
    kind: Any = type(pretrained(model))
    return _labels_of(kind)


@cache
def _labels_of(kind: Any) -> Labels | None:
    names, takes = [x.__name__ for x in kind.__mro__], inspect.signature(kind.forward).parameters
    for pattern, labels in _BY_NAME.items():
        if any(re.search(pattern, name) for name in names):
            return labels
    if "return_loss" in takes:
        return "pairs"
    if kind.can_generate() or any(re.search(_WRITES, name) for name in names):
        return "target" if "decoder_input_ids" in takes else "next"
    return None
