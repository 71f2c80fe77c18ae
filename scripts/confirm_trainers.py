"""Confirms faults that `gate_trainer` finds in Transformers and TRL, with no part of orthotrain.

Each line trains twice for one step of plain SGD, on the same samples, and prints how far apart the
two updates are. Run it from the repository's root: python -m scripts.confirm_trainers
"""

import tempfile

import peft
import torch
import transformers

from tests.orthotrain_transformers import trainers as make

SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
SGD |= {"save_strategy": "no", "train_sampling_strategy": "sequential"}
DROPOUTS = "dropout", "attention_dropout", "p"


def update(trainer):
    for module in trainer.model.modules():
        vars(module).update({x: 0.0 for x in DROPOUTS if type(vars(module).get(x)) is float})
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before


def compare(name, build, plain, switched):
    want, got = (update(build(**SGD | options)) for options in (plain, switched))
    gap, ratio = (got - want).norm() / want.norm(), got.norm() / want.norm()
    print(f"{name}: {gap:.1%} off, {ratio:.2f} times the size")


def main(folder):
    padding = transformers.DataCollatorWithPadding(make.tokenizer())
    pairs = make.rows(lambda ids: ids[1::2])
    heads = [
        (make.llama,),
        (lambda: make.bert("SequenceClassification"), make.rows(lambda x: x[0] % 2), padding),
        (lambda: make.bert("TokenClassification"), make.rows(lambda x: [i % 2 for i in x])),
        (make.t5, pairs),
        (make.bart, pairs),
        (make.whisper, make.speech(), make.collate_speech),
    ]
    for model, *data in heads:
        compare(
            f"{type(model()).__name__}, 4 micro-batches",
            lambda model=model, data=data, **x: make.trainer(folder, model(), *data, **x),
            {"per_device_train_batch_size": 8},
            {"gradient_accumulation_steps": 4},
        )

    def whisper_with_lora(**options):
        model = peft.get_peft_model(make.whisper(), make.lora(modules_to_save=["proj_out"]))
        return make.trainer(folder, model, make.speech(), make.collate_speech, **options)

    reentrant = {"activation_checkpointing_kwargs": {"use_reentrant": True}}
    reentrant |= {"activation_checkpointing": True}
    compare("Whisper with LoRA, reentrant checkpoints", whisper_with_lora, {}, reentrant)

    def gpt2(side, **options):
        collator = transformers.DataCollatorForLanguageModeling(
            make.tokenizer(padding_side=side), False
        )
        data = [{"input_ids": ids} for ids in make.token_lists()]
        return make.trainer(folder, make.gpt2(), data, collator, **options)

    compare("GPT-2, padded on the left", gpt2, {"side": "right"}, {"side": "left"})

    flattening = transformers.DataCollatorWithFlattening()
    compare(
        "Llama, flattened, with a cache",
        lambda **x: make.trainer(folder, make.llama(), **x),
        {},
        {"collator": flattening, "use_cache": True},
    )
    compare(
        "SFT of BLOOM, padding_free",
        lambda **x: make.sft(folder, make.bloom(), max_length=None, **x),
        {},
        {"padding_free": True},
    )
    compare(  # one step takes every sample
        "SFT of Llama, wrapped packing",
        lambda **x: make.sft(folder, per_device_train_batch_size=16, max_length=512, **x),
        {},
        {"packing": True, "packing_strategy": "wrapped"},
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
