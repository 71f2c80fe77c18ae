"""Small trainers, set up as users set theirs up."""

import copy
import random

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

VOCABULARY, PAD, EOS = 64, 0, 1
SMALL = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": EOS}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2}
TWO_STACKS = {"d_model": 32, "decoder_start_token_id": EOS} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}


def tokenizer(**options):
    words = {word: i for i, word in enumerate(["<pad>", "</s>", "<mask>"])}
    words |= {f"w{i}": i for i in range(len(words), VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<mask>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special, **options)


def built(name, seed=0, **fields):
    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SMALL | fields))


def llama(seed=0, **fields):
    return built("LlamaForCausalLM", seed, **LAYERS | fields)


def gpt2():
    return built("GPT2LMHeadModel", n_embd=32, n_layer=1, n_head=2, n_positions=64)


def bloom():
    return built("BloomForCausalLM", hidden_size=32, n_layer=1, n_head=2)


def bert(head, **fields):
    return built(f"BertFor{head}", **LAYERS | fields)


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    return built("T5ForConditionalGeneration", decoder_start_token_id=PAD, **sizes)


def bart():
    return built("BartForConditionalGeneration", **TWO_STACKS)


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 32}
    return built("WhisperForConditionalGeneration", **TWO_STACKS, **sizes)


def lora(**options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, **options)


def token_lists(seed=0, count=16):
    draw = random.Random(seed)
    return [draw.choices(range(3, VOCABULARY), k=draw.randint(4, 20)) for _ in range(count)]


def rows(labels=list, seed=0):
    """Tokenized samples of many lengths. `labels` makes a sample's labels from its tokens."""
    return [{"input_ids": ids, "labels": labels(ids)} for ids in token_lists(seed)]


def speech():
    draw = torch.Generator().manual_seed(0)
    return [
        {"input_features": torch.randn(8, 16, generator=draw), "labels": ids}
        for ids in token_lists()
    ]


def padded(lists, value, side="right"):
    tensors = [torch.tensor(one) for one in lists]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, padding_side=side)


def collate_speech(samples):
    features = torch.stack([sample["input_features"] for sample in samples])
    return {"input_features": features, "labels": padded([x["labels"] for x in samples], -100)}


def arguments(kind, folder, **options):
    usual = {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "max_steps": 2}
    return kind(output_dir=str(folder), report_to=[], disable_tqdm=True, **usual | options)


def trainer(folder, model, data=None, collator=None, kind=transformers.Trainer, **options):
    own = {name: options.pop(name, None) for name in ("compute_loss_func", "callbacks")}
    is_seq2seq = kind is transformers.Seq2SeqTrainer
    config = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    return kind(
        model=model,
        args=arguments(config, folder, **options),
        train_dataset=data or rows(),
        data_collator=collator or transformers.DataCollatorForSeq2Seq(tokenizer()),
        **own,
    )


def texts(seed):
    return [" ".join(f"w{token}" for token in ids) + " " for ids in token_lists(seed)]


def sft(folder, model=None, seed=0, adapter=None, compute_loss_func=None, **options):
    return trl.SFTTrainer(
        model=model or llama(seed),
        args=arguments(trl.SFTConfig, folder, **options),
        train_dataset=datasets.Dataset.from_dict({"text": texts(seed)}),
        processing_class=tokenizer(),
        peft_config=adapter,
        compute_loss_func=compute_loss_func,
    )


def dpo(folder, model=None, seed=0, adapter=None, **options):
    columns = {name: texts(3 * seed + i) for i, name in enumerate(("prompt", "chosen", "rejected"))}
    return trl.DPOTrainer(
        model=model or llama(seed),
        ref_model=None if adapter else copy.deepcopy(model or llama(seed)),
        args=arguments(trl.DPOConfig, folder, **options),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        peft_config=adapter,
    )


def stock(kind, folder, *, seed, with_lora, layers=1, **options):
    """A sound trainer, with accumulation and checkpoints."""
    options |= {"gradient_accumulation_steps": 2}
    adapter = lora(task_type="CAUSAL_LM") if with_lora else None
    model = llama(seed, num_hidden_layers=layers)
    if kind != "Trainer":
        make = {"SFTTrainer": sft, "DPOTrainer": dpo}[kind]
        return make(folder, model, seed=seed, adapter=adapter, **options)
    model = peft.get_peft_model(model, adapter) if adapter else model
    return trainer(folder, model, rows(seed=seed), activation_checkpointing=True, **options)
