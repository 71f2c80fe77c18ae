"""Confirms each kind of failure in the survey, with torch and Transformers alone.

    python docs/confirm_failures.py [CASE ...]

Each case builds a tiny model and computes its gradient in two ways that should agree. It prints
their relative difference, beside that of a control that lacks the cause. Rounding is about 1e-6.
The comment above a case gives the cause, and says whether it is a bug or a known limit.
"""

import sys
import tempfile

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "use_cache": False,
}
GEMMA4 = {"head_dim": 16, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8}
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "dropout": 0.0}
generator = torch.Generator().manual_seed(0)
SAMPLES = [torch.randint(3, 128, (n,), generator=generator) for n in (29, 11, 22, 17)]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def tiny(model_type, auto=AutoModelForCausalLM, **fields):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | fields)
    return auto.from_config(config, attn_implementation="eager").train()


def flat_gradient(model):
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.cat([part.flatten() for part in parts])


def gradient(model, *batches):
    """The gradient of the mean loss over the labels of all `batches`."""
    model.zero_grad()
    counts = [(batch["labels"] != -100).sum() for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        (model(**batch).loss * count / sum(counts)).backward()
    return flat_gradient(model)


def difference(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def padded(samples, side="right"):
    """A batch in which each sample's first token has no label."""

    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, padding_side=side)

    labels = [torch.cat([torch.tensor([-100]), ids[1:]]) for ids in samples]
    mask = pad([torch.ones_like(ids) for ids in samples], 0)
    batch = {"input_ids": pad(samples, 1), "labels": pad(labels, -100), "attention_mask": mask}
    return batch | ({"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if side == "left" else {})


ALONE = [padded([ids]) for ids in SAMPLES]
RIGHT, LEFT = padded(SAMPLES), padded(SAMPLES, "left")
PACKED = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in SAMPLES])


def against_alone(model, batch):
    return difference(gradient(model, batch), gradient(model, *ALONE))


def trainer_against_alone(model, batches):
    """One step of a Trainer that accumulates over `batches`, against the plain gradient."""
    expected, seen = gradient(model, *batches), []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            seen.append(flat_gradient(model))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=len(batches),
            max_steps=1,
            max_grad_norm=0,
            learning_rate=0,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        rows = [{name: value[0] for name, value in batch.items()} for batch in batches]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Watch()])
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return difference(seen[0], expected)


# With a cache, the mask ignores restarts in `position_ids`. The cache is on by default, unless a
# `Trainer` of version 5 or checkpointing turns it off. Seen in llama, and most causal types. Bug.
@case
def packing_with_a_cache():
    """Llama; the control has no cache."""
    return [against_alone(tiny("llama", use_cache=cache), PACKED) for cache in (True, False)]


# Convolutions and recurrent layers carry state into the next sample. Seen in mamba2, jamba,
# qwen3_next. Documented limit.
@case
def packing_through_state():
    """LFM2 with a convolution; the control has only attention."""
    kinds = (["conv", "full_attention"], ["full_attention"] * 2)
    return [
        against_alone(tiny("lfm2", layer_types=k, initializer_range=0.2), PACKED) for k in kinds
    ]


# The mask for sparse attention is made without `position_ids`. Seen in deepseek_v32, glm_moe_dsa,
# hy_v4. Limit, since packing is promised only for standard attention.
@case
def packing_with_sparse_attention():
    """DeepSeek-V3.2, whose indexer picks the keys; the control is DeepSeek-V3."""
    fields = {"q_lora_rank": 16, "kv_lora_rank": 16}
    return [against_alone(tiny(name, **fields), PACKED) for name in ("deepseek_v32", "deepseek_v3")]


# The model accepts `position_ids`, and makes no mask from them. Seen in bloom, mpt. Limit, of which
# the collator's docstring warns.
@case
def packing_without_positions():
    """MPT; the control is padded."""
    return [against_alone(tiny("mpt"), batch) for batch in (PACKED, RIGHT)]


# Positions are counted from the first column. Seen in bart:causal, marian:causal. Limit of absolute
# positions.
@case
def left_padding_without_positions():
    """BART's decoder; the control is padded on the right."""
    return [against_alone(tiny("bart", **BART), batch) for batch in (LEFT, RIGHT)]


# Padding runs through a convolution or a recurrent state. Seen in recurrent_gemma, rwkv. Bug; RWKV
# warns that it ignores the mask.
@case
def left_padding_through_state():
    """RecurrentGemma; the control is padded on the right."""
    model = tiny("recurrent_gemma", num_hidden_layers=3, lru_width=64)
    return [against_alone(model, batch) for batch in (LEFT, RIGHT)]


# The model ignores the attention mask. Seen in cpmant. Limit.
@case
def right_padding_is_read():
    """CPM-Ant, which ignores the attention mask; the control is Llama."""
    cpmant = tiny("cpmant", dim_head=16, dim_ff=64)
    return [against_alone(model, RIGHT) for model in (cpmant, tiny("llama"))]


# The indexer assumes padding on the left. Seen in kolibri1_1. Limit, noted in its source.
@case
def right_padding_with_an_indexer():
    """Kolibri, whose indexer assumes padding on the left; the control has it there."""
    fields = {"head_dim": 16, "num_hidden_layers": 5, "num_experts": 4, "num_experts_per_tok": 2}
    fields |= {"moe_intermediate_size": 16, "index_num_heads": 2, "num_key_value_heads": 2}
    fields |= {"index_num_local_tokens": 8, "index_num_sink_tokens": 2, "index_compression": 4}
    model = tiny("kolibri1_1", index_topk=8, index_pool_size=8, **fields)
    return [against_alone(model, batch) for batch in (RIGHT, LEFT)]


# Attention's temperature goes by the column, and not by `position_ids`. At full size this takes
# rows of 8,192 tokens. Seen in llama4. Bug.
@case
def temperature_by_column():
    """Llama 4, left-padded past `floor_scale`; the control stays below it."""
    fields = {"head_dim": 16, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    models = [tiny("llama4_text", floor_scale=scale, **fields) for scale in (8, 8192)]
    return [against_alone(model, LEFT) for model in models]


# The `Trainer` leaves the division to a model that ignores `num_items_in_batch`, so gradients are
# multiplied by the steps. Seen in bart:causal, cpmant, Llama's classifier. Bug.
@case
def accumulation_multiplies():
    """A Llama classifier over 4 steps; the control takes one."""
    model = tiny("llama", AutoModelForSequenceClassification)
    batches = [{"input_ids": ids[None], "labels": torch.tensor([1])} for ids in SAMPLES]
    return [trainer_against_alone(model, batches[:steps]) for steps in (4, 1)]


@case
def accumulation_multiplies_in_a_decoder():
    """BART's decoder over 4 steps; the control is Llama."""
    return [trainer_against_alone(m, ALONE) for m in (tiny("bart", **BART), tiny("llama"))]


# The class sets `accepts_loss_kwargs=False`, so the `Trainer` takes a mean of means. Seen in
# gemma4, gemma4_unified. Bug.
@case
def accumulation_of_means():
    """Gemma 4's composite class; the control is its text model."""
    composite = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma4", text_config=TINY | GEMMA4)
    )
    return [trainer_against_alone(m, ALONE) for m in (composite, tiny("gemma4_text", **GEMMA4))]


# Keys and values that later layers share are made without a graph. Seen in gemma3n, kolibri1_1,
# Gemma 4 with shared layers. Bug.
@case
def reentrant_shared_layers():
    """Gemma 4 with layers that share keys and values; the control isn't reentrant."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = tiny("gemma4_text", num_kv_shared_layers=2, **layers, **GEMMA4)
    expected, found = gradient(model, RIGHT), []
    for reentrant in (True, False):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        found.append(difference(gradient(model, RIGHT), expected))
    return found


# The cache stays on under checkpoints, and backward raises an error. Seen in roformer. Bug.
@case
def checkpoints_with_a_cache():
    """RoFormer's decoder, which keeps its cache under checkpoints; the control has no cache."""
    found = []
    for cache in (True, False):
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = tiny("roformer", is_decoder=True, use_cache=cache, **rates)
        expected = gradient(model, RIGHT)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            found.append(difference(gradient(model, RIGHT), expected))
        except RuntimeError:  # in backward, where the recomputed layer finds its own keys cached
            found.append(float("inf"))
    return found


# The gradient of the relative positions depends on the row's width. Seen in prophetnet. Bug.
@case
def right_padding_in_prophetnet():
    """ProphetNet's decoder; the control is Llama."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "decoder_ffn_dim": 64, "num_decoder_layers": 2}
    rates = dict.fromkeys(["dropout", "attention_dropout", "activation_dropout"], 0.0)
    config = AutoConfig.for_model("prophetnet", use_cache=False, **sizes, **rates)
    prophetnet = AutoModelForCausalLM.from_config(config).train()
    return [against_alone(model, RIGHT) for model in (prophetnet, tiny("llama"))]


# A router's auxiliary loss is a product of means over the batch. Default configs leave it off. Seen
# in mixtral with output_router_logits. Maths that can't be split.
@case
def auxiliary_loss():
    """Mixtral with its router's loss, in one batch; the control leaves that loss out."""
    return [against_alone(tiny("mixtral", output_router_logits=on), RIGHT) for on in (True, False)]


def head_accumulates(kind, model_type, inputs, labels, **fields):
    """A model over 4 steps, each with one sample and one count of labels; the control takes one."""
    torch.manual_seed(0)
    model = getattr(transformers, kind)(AutoConfig.for_model(model_type, **fields)).train()
    batches = [
        inputs() | {"labels": torch.randint(2, labels) + 3 * bool(labels[1:])} for _ in range(4)
    ]
    return [trainer_against_alone(model, batches[:steps]) for steps in (4, 1)]


def some_tokens():
    return {"input_ids": torch.randint(3, 128, (1, 9))}


def an_image():
    return {"pixel_values": torch.randn(1, 3, 32, 32)}


SWIN = {"image_size": 32, "embed_dim": 16, "depths": [1], "num_heads": [2], "window_size": 4}
SWIN |= {"drop_path_rate": 0.0}
ENCODER = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 64}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@case
def accumulation_in_bert():
    """BERT's classifier."""
    kind = "BertForSequenceClassification"
    return head_accumulates(kind, "bert", some_tokens, (1,), **TINY, **NO_DROPOUT)


@case
def accumulation_in_token_classes():
    """BERT for named entities."""
    kind = "BertForTokenClassification"
    return head_accumulates(kind, "bert", some_tokens, (1, 9), num_labels=5, **TINY, **NO_DROPOUT)


# Other heads multiply their gradients by the steps too. The first Swin divides rightly. Seen in t5,
# bart, whisper, bert:tokens, swinv2. Bug.
@case
def accumulation_in_t5():
    """T5."""
    fields = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 2, "vocab_size": 128}
    fields |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
    return head_accumulates("T5ForConditionalGeneration", "t5", some_tokens, (1, 5), **fields)


@case
def accumulation_in_bart():
    """BART, whole."""
    fields = BART | ENCODER | {"d_model": 32, "vocab_size": 128}
    return head_accumulates("BartForConditionalGeneration", "bart", some_tokens, (1, 5), **fields)


@case
def accumulation_in_whisper():
    """Whisper."""
    fields = BART | ENCODER | {"d_model": 32, "max_source_positions": 8}
    sound = lambda: {"input_features": torch.randn(1, 80, 16)}  # noqa: E731
    return head_accumulates("WhisperForConditionalGeneration", "whisper", sound, (1, 5), **fields)


@case
def accumulation_in_swin():
    """Swin v2; the control is the first Swin over 4 steps, which divides rightly."""
    kinds = {"Swinv2ForImageClassification": "swinv2", "SwinForImageClassification": "swin"}
    return [head_accumulates(*kind, an_image, (1,), **SWIN)[0] for kind in kinds.items()]


# The softmax over where an answer starts and ends includes the padding. Seen in bert:qa. Limit.
@case
def spans_read_padding():
    """BERT's span head on a padded row; the control has no padding."""
    model, found = tiny("bert", transformers.AutoModelForQuestionAnswering, **NO_DROPOUT), []
    span = {"start_positions": torch.tensor([2]), "end_positions": torch.tensor([4])}
    for pads in 0, 9, 0:
        ids = torch.nn.functional.pad(SAMPLES[1][None], (0, pads))
        model.zero_grad()
        model(ids, (ids != 0).long(), **span).loss.backward()
        found.append(flat_gradient(model))
    return [difference(other, found[0]) for other in found[1:]]


# An encoder's classifier reads the first column, which is padding. Seen in bert:classifier,
# roberta:classifier, electra:classifier. Limit.
@case
def classes_read_the_first_column():
    """BERT's classifier, padded on the left; the control is padded on the right."""
    model, label = tiny("bert", AutoModelForSequenceClassification, **NO_DROPOUT), torch.tensor([1])
    expected = gradient(model, *(batch | {"labels": label} for batch in ALONE))
    batches = (batch | {"labels": label.repeat(4)} for batch in (LEFT, RIGHT))
    return [difference(gradient(model, batch), expected) for batch in batches]


# An encoder reads `position_ids`, and makes no mask from them. Seen in megatron-bert, big_bird,
# rembert, xlm. Limit.
@case
def packing_in_an_encoder():
    """Megatron's BERT, which reads position_ids and makes no mask; the control is padded."""
    model = tiny("megatron-bert", transformers.AutoModelForMaskedLM, **NO_DROPOUT)
    return [against_alone(model, batch) for batch in (PACKED, RIGHT)]


def masked_against_alone(*model_types, **fields):
    models = (
        tiny(x, transformers.AutoModelForMaskedLM, **NO_DROPOUT | fields) for x in model_types
    )
    return [against_alone(model, RIGHT) for model in models]


# Convolutions, a Fourier transform or pooling mix the padding into a row. Seen in convbert, fnet,
# funnel. Limit.
@case
def padding_through_a_convolution():
    """ConvBERT, whose convolutions read the padding; the control is BERT."""
    return masked_against_alone("convbert", "bert", embedding_size=64)


@case
def padding_through_a_fourier_transform():
    """FNet, which has no mask; the control is BERT."""
    return masked_against_alone("fnet", "bert")


@case
def padding_through_pooling():
    """Funnel, which pools pairs of tokens; the control has one block, and so no pooling."""
    fields = {"vocab_size": 128, "d_model": 64, "n_head": 4, "d_head": 16, "d_inner": 64}
    fields |= {"hidden_dropout": 0.0, "attention_dropout": 0.0}
    configs = (transformers.FunnelConfig(block_sizes=x, **fields) for x in ([1, 1], [2]))
    torch.manual_seed(0)
    return [against_alone(transformers.FunnelForMaskedLM(x), RIGHT) for x in configs]


# The layers share one graph for relative positions, and backward raises an error. Seen in sew-d,
# speecht5. Bug.
@case
def reentrant_shared_positions():
    """SEW-D, whose layers share one graph for relative positions; the control isn't reentrant."""
    rates = ["hidden", "activation", "attention", "final", "feat_proj"]
    fields = {f"{name}_dropout": 0.0 for name in rates} | {"conv_dim": [16] * 13}
    model, found = tiny("sew-d", transformers.AutoModelForCTC, mask_time_prob=0.0, **fields), []
    batch = {"input_values": torch.randn(1, 6400), "labels": SAMPLES[1][None, :4]}
    expected = gradient(model, batch)
    for reentrant in True, False:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        try:
            found.append(difference(gradient(model, batch), expected))
        except RuntimeError:  # backward goes through the shared graph a second time
            found.append(float("inf"))
    return found


# The loss compares the samples of a pass. Seen in siglip. Maths that can't be split.
@case
def losses_that_compare_samples():
    """SigLIP, on two pairs one at a time; the control has them together, in the other order."""
    torch.manual_seed(0)
    vision = TINY | {"image_size": 32}
    config = AutoConfig.for_model("siglip", text_config=TINY, vision_config=vision)
    model, gradients = transformers.SiglipModel(config), []
    texts, images = torch.randint(3, 128, (2, 9)), torch.randn(2, 3, 32, 32)
    for parts in [[0, 1]], [[0], [1]], [[1, 0]]:
        model.zero_grad()
        for rows in parts:
            (model(texts[rows], images[rows], return_loss=True).loss / len(parts)).backward()
        gradients.append(flat_gradient(model))
    return [difference(other, gradients[0]) for other in gradients[1:]]


@case
def labelled_padding():
    """Llama, with its pads left in the labels; the control has -100 there."""
    wrong = RIGHT | {"labels": RIGHT["labels"].where(RIGHT["attention_mask"] == 1, 1)}
    return [against_alone(tiny("llama"), batch) for batch in (wrong, RIGHT)]


@case
def left_padding_with_no_position_ids():
    """GPT-2; the control has position_ids."""
    model = tiny("gpt2", **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0))
    wrong = {name: value for name, value in LEFT.items() if name != "position_ids"}
    return [against_alone(model, batch) for batch in (wrong, LEFT)]


# BatchNorm's running statistics move twice in a step. The gradient is right, and the error is that
# of the running means. Seen in mobilevit, canary, cohere_asr. Limit of torch's checkpoints.
@case
def batch_norm_moves_twice():
    """BatchNorm's running means in a checkpointed MobileViT; the control has no checkpoint."""
    means, image = [], torch.randn(2, 3, 64, 64, generator=generator)
    for is_checkpointed in False, True, False:
        torch.manual_seed(0)
        model = transformers.MobileViTForImageClassification(transformers.MobileViTConfig())
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model(image, labels=torch.tensor([0, 1])).loss.backward()
        means.append(torch.cat([x for name, x in model.named_buffers() if "mean" in name]))
    return [difference(other, means[0]) for other in means[1:]]


# The ranges that are kept for quantising include the padding. The gradient is right, and the error
# is that of the ranges. Seen in ibert. Limit.
@case
def ranges_read_padding():
    """The ranges that I-BERT keeps for quantising, on a padded row; the control has no padding."""
    ranges = []
    for pads in 0, 9, 0:
        model = tiny("ibert", transformers.AutoModel, **NO_DROPOUT)
        ids = torch.nn.functional.pad(SAMPLES[1][None], (0, pads), value=2)
        model(ids, (ids != 2).long())
        ranges.append(torch.cat([x for name, x in model.named_buffers() if "x_m" in name]))
    return [difference(other, ranges[0]) for other in ranges[1:]]


# On a CPU, BatchNorm's backward is wrong for one image whose gradient arrives transposed. The
# sample alone is the wrong run. Seen in rt_detr. Bug in torch 2.13.
@case
def batch_norm_of_one_image():
    """torch's BatchNorm on a CPU, before a transpose as in RT-DETR; the control has two images."""

    def input_gradient(count, change):
        torch.manual_seed(0)
        x = torch.randn(count, 8, 4, 4, requires_grad=True)
        y = torch.nn.BatchNorm2d(8)(x)
        y.register_hook(change)
        tokens = torch.cat([y.flatten(2).transpose(1, 2), torch.zeros(count, 5, 8)], 1)
        tokens.backward(torch.randn_like(tokens))
        return x.grad

    changes = lambda x: x, torch.Tensor.contiguous
    return [difference(*(input_gradient(count, x) for x in changes)) for count in (1, 2)]


# Attention's backward is a stand-in, and not its derivative. Seen in yoso. By design.
@case
def a_stand_in_for_the_gradient():
    """YOSO's attention, whose backward isn't its derivative; the control is that of v."""
    from transformers.models.yoso.modeling_yoso import YosoCumulation

    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 6, 8).div(8).requires_grad_() for _ in range(3))
    mask = torch.ones(1, 6)
    theirs = YosoCumulation.apply(mask, mask, q, k, v, {"hash_code_len": 9})
    plain = (1 - (q @ k.mT).acos() / torch.pi) ** 9 @ v
    gradients = (torch.autograd.grad(y.sum(), (q, v)) for y in (theirs, plain))
    return [difference(*pair) for pair in zip(*gradients, strict=True)]


# A mask of -1e10 overflows, so a padded batch's loss is NaN. Seen in longt5. Bug.
@case
def mask_overflows_fp16():
    """Whether LongT5's loss on a padded batch is NaN in fp16; the control is in bf16."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "local_radius": 3}
    config = transformers.LongT5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    model, ids = transformers.LongT5ForConditionalGeneration(config), torch.randint(64, (2, 29))
    mask = (torch.arange(29) < torch.tensor([[29], [11]])).long()

    found = []
    for dtype in torch.half, torch.bfloat16:
        with torch.autocast("cpu", dtype):
            found.append(float(model(ids, attention_mask=mask, labels=ids).loss.isnan()))
    return found


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(f"Transformers {transformers.__version__}, torch {torch.__version__}")
    for name in sys.argv[1:] or CASES:
        found, control = CASES[name]()
        print(f"{name:38} {found:8.2g}   control {control:8.2g}   {CASES[name].__doc__}")
