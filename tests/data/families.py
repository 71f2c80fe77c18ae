"""Small tokenizers of each family in common use, trained on the spot."""

import functools
import json
from pydoc_data.topics import topics

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

PROSE = topics["types"][:12_000]
AWKWARD = (
    "Don't   stop:\n\n\n    x = 1234567 + 89...\t(café, cafe\u0301) 日本語の文章。次の文、🙂🙂 "
    "end.\n<|endoftext|> a</s>b <s> it's\n \n"
)
FAMILIES = "gpt2", "prefix_space", "llama3", "llama2", "unigram", "wordpiece"

_LLAMA3_WORDS = (
    r"'s|'t|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


_ENDS = {"eos_token": "<|endoftext|>"}
# Files beside a tokenizer.json that add to it, or disagree with it or with each other.
SIDE_FILES = {
    "special_tokens_map": {
        "tokenizer_config.json": _ENDS,
        "special_tokens_map.json": {"eos_token": "<|stop|>", "pad_token": "<pad>"},
    },
    "added_tokens": {"tokenizer_config.json": _ENDS, "added_tokens.json": {"<tool>": 600}},
    "added_tokens_decoder": {
        "tokenizer_config.json": {
            "eos_token": "<|stop|>",
            "added_tokens_decoder": {"600": {"content": "<|stop|>", "lstrip": True}},
        }
    },
    "class": {
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    },
    "split_special_tokens": {"tokenizer_config.json": _ENDS | {"split_special_tokens": True}},
    "templates": {
        "tokenizer_config.json": _ENDS | {"chat_template": "outdated"},
        "chat_template.jinja": "{{ messages }}",
        "additional_chat_templates/tools.jinja": "{{ tools }}",
    },
}


def save_tokenizer(family, folder, side_files=None):
    for name, content in {"tokenizer.json": definition(family), **(side_files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "tokenizer.json"


def save_letters(folder):
    """It has a token for a to z and none for the unknown, so it drops any other character."""
    tokenizer = Tokenizer(models.BPE({chr(ord("a") + n): n for n in range(26)}, []))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = splitters.WhitespaceSplit()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "letters.json"))
    return folder / "letters.json"


def save_with_fallback_bytes(folder, letters, decoder=None):
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    vocabulary = {name: number for number, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.decoder = decoder
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@functools.cache
def trained(family):
    return Tokenizer.from_str(definition(family))


@functools.cache
def definition(family):
    options = {"vocab_size": 600, "show_progress": False}
    if family == "llama2":  # no splitting into words, so that tokens can span them
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(spaces)
        tokenizer.decoder = decoders.Metaspace()
        opening = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.post_processor = opening
        trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], **options)
    elif family == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme="first")
        trainer = trainers.UnigramTrainer(special_tokens=["<unk>"], unk_token="<unk>", **options)
    elif family == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece())
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"], **options)
    else:
        tokenizer = Tokenizer(models.BPE())
        steps = [splitters.ByteLevel(family == "prefix_space", use_regex=family != "llama3")]
        if family == "llama3":
            steps.insert(0, splitters.Split(Regex(_LLAMA3_WORDS), "isolated"))
        tokenizer.pre_tokenizer = splitters.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            special_tokens=["<|endoftext|>"],
            initial_alphabet=splitters.ByteLevel.alphabet(),
            **options,
        )
    tokenizer.train_from_iterator([PROSE, *[AWKWARD] * 20], trainer)
    return tokenizer.to_str()
