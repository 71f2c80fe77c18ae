"""Loads a Hugging Face tokenizer, and runs it through the `tokenizers` library."""

import json
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthotrain import Tokenizer, UsageError, builtin_tokenizer, import_extra
from orthotrain.files import MODEL_FILES, Files, carried_files, parse_json, read_json
from orthotrain_transformers.huggingface.hub import find_file, read_files, split_revision

Tokens = NDArray[np.integer[Any]]
Span = tuple[int, int]  # a range of characters in a text, as (start, stop)
FlaggedTokens = tuple[Tokens, NDArray[np.bool_]]  # ids, and a flag for each

# These files can add to a tokenizer.json or overrule it, so Transformers loads a folder with any.
SIDE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_COMMON_END_TOKENS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"


def open_tokenizer(name: str) -> Tokenizer:
    """A tokenizer.json, a folder that holds one or an older vocabulary, or a hub name."""
    local = Path(name).expanduser()
    source = str(local.parent if local.is_file() else local if local.is_dir() else name)
    path = local if local.is_file() else find_file(source, "tokenizer.json")
    if path and (path.parent / "checkpoint.json").exists():
        return _from_checkpoint(path)
    side_files = read_files(source, SIDE_FILES)
    if path:
        own, config = builtin_tokenizer(definition := read_json(path)), "tokenizer_config.json"
        if not side_files:
            return own or LibraryTokenizer(path, definition, {}, {})
        if own and list(side_files) == [config]:
            settings = parse_json(side_files[config], f"{source}/{config}")
            if saved := builtin_tokenizer(definition, settings):
                return saved
    return _from_transformers(source, path, side_files)


def _from_checkpoint(path: Path) -> Tokenizer:
    """Reads what `save` wrote, so a run keeps its ids whichever Transformers is installed."""
    definition, settings = read_json(path), read_json(path.with_name("tokenizer_config.json"))
    if own := builtin_tokenizer(definition, settings):
        return own
    carried = carried_files(path.parent)
    files = {name: content for name, content in carried.items() if name not in MODEL_FILES}
    return LibraryTokenizer(path, definition, settings, files)


def _from_transformers(source: str, path: Path | None, side_files: Files) -> Tokenizer:
    """The tokenizer that `AutoTokenizer` builds. `path` is its tokenizer.json, if it has one."""
    lacking = f"{source} has no tokenizer.json, and no older vocabulary that Transformers reads"
    if not (path or side_files or find_file(source, "config.json")):
        raise UsageError(f"{lacking}.")
    transformers = import_extra("transformers", f"The tokenizer of {source}")
    options = {"tokenizer_file": str(path)} if path and path.name != "tokenizer.json" else {}
    repository, revision = split_revision(source)
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(
            repository, revision=revision, trust_remote_code=False, **options
        )
    except Exception as error:  # each kind of bad file raises a different type
        what = f"Transformers can't load the tokenizer of {source}" if path else lacking
        raise UsageError(f"{what}: {type(error).__name__}: {str(error).strip()}") from error
    vocabulary = read_files(source, theirs.vocab_files_names.values())
    if path:
        vocabulary["tokenizer.json"] = path.read_bytes()
    if not vocabulary:  # Transformers then builds a tokenizer of special tokens alone
        raise UsageError(f"{lacking}.")
    if not hasattr(theirs, "backend_tokenizer"):
        raise UsageError(
            f"{source} has a {type(theirs).__name__}, which the tokenizers library can't run. "
            "Use a tokenizer that has a tokenizer.json."
        )

    templates, names = theirs.chat_template, []
    if isinstance(templates, dict):
        names = [f"additional_chat_templates/{name}.jinja" for name in sorted(templates)]
        templates = [{"name": name, "template": templates[name]} for name in sorted(templates)]
    settings = theirs.special_tokens_map | {
        "additional_special_tokens": [str(token) for token in theirs.extra_special_tokens],
        "split_special_tokens": theirs.split_special_tokens,
        "sanitize_control_tokens": getattr(theirs, "sanitize_control_tokens", False),
        "chat_template": templates,
    }
    definition = json.loads(theirs.backend_tokenizer.to_str())
    files = vocabulary | side_files | read_files(source, names)
    return LibraryTokenizer(source, definition, settings, files)


class LibraryTokenizer(Tokenizer):
    """A tokenizer.json, through the `tokenizers` library."""

    is_thread_safe = True

    def __init__(
        self, path: str | Path, definition: dict[str, Any], settings: dict[str, Any], files: Files
    ) -> None:
        self._path, self._files = path, files
        self._kept, self._lacking = set[str](), set[str]()  # characters, by `_has_no_token`
        self._kept_ascii = b""
        self._settings = {
            key: x for key, x in settings.items() if x and key not in self.PLAIN_CONFIG
        }
        # A saved tokenizer may have truncation, padding or dropout on, which would spoil a corpus.
        self._definition: dict[str, Any] = definition | {"truncation": None, "padding": None}
        if isinstance(model := definition.get("model"), dict) and model.get("dropout"):
            self._definition["model"] = model | {"dropout": None}
        if not files:  # nothing has loaded it yet, so it may be no tokenizer
            _ = self._inner
        added = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
        self._added, self._added_ids = added, set(added.values())
        named = self._settings.get("eos_token")
        named = named.get("content") if isinstance(named, dict) else named
        if end := next((token for token in (named, *_COMMON_END_TOKENS) if token in added), None):
            self.end = added[end]
            if not files:  # with side files, a chat template gets only their eos_token
                self._settings["eos_token"] = end

    @cached_property
    def _inner(self) -> Any:
        """A large one takes a second to build, and an export never needs it."""
        library = import_extra("tokenizers", f"The tokenizer {self._path}")
        try:
            inner = library.Tokenizer.from_buffer(self.definition_file)
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"{self._path} is not a tokenizer.json: {error!r}.") from error
        if self._files and (model := self._definition["model"]).get("type") == "Unigram":
            # The library's JSON reader rounds the scores, which breaks ties unlike Transformers.
            scores = [tuple(entry) for entry in model["vocab"]]
            options = model.get("unk_id"), model.get("byte_fallback", False)
            inner.model = library.models.Unigram(scores, *options)
        inner.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        return inner

    @cached_property
    def vocab_size(self) -> int:  # type: ignore[override]
        return int(max(self._inner.get_vocab().values(), default=0)) + 1

    @cached_property
    def start(self) -> tuple[int, ...]:  # type: ignore[override]
        """What the post-processor puts before a text, such as Llama's <s>."""
        if not self._inner.num_special_tokens_to_add(False):
            return ()
        probe = self._inner.encode("a")
        return tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        encodings = self._encodings(self._inner.encode_batch_fast, texts)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    def encode_spans(self, texts: list[str], spans: list[list[Span]]) -> list[FlaggedTokens]:
        inner = self._without_breaks if any(self.BREAK in text for text in texts) else self._inner
        encodings = self._encodings(inner.encode_batch, texts)
        return [self._flagged(*row) for row in zip(texts, encodings, spans, strict=True)]

    def _flagged(self, text: str, encoding: Any, spans: list[Span]) -> FlaggedTokens:
        ids, span_of = encoding.ids, encoding.token_to_chars  # listing all the offsets is slow
        places, flags = range(len(ids)), np.zeros(len(ids), np.bool_)
        for start, stop in spans:
            first = bisect_right(places, start, key=lambda place: span_of(place)[1])
            # A special token before the span may have swallowed the span's first spaces.
            if first < len(ids) and ids[first] in self._added_ids:
                first += bool(text[span_of(first)[0] : start].strip())
            flags[first : bisect_left(places, stop, key=lambda place: span_of(place)[0])] = True
        return np.array(ids, dtype=np.uint32), flags

    @cached_property
    def _without_breaks(self) -> Any:
        """A copy whose normalizer drops `BREAK`. Special tokens are matched before that runs."""
        library = import_extra("tokenizers", f"The tokenizer {self._path}")
        inner, steps = copy(self._inner), library.normalizers
        inner.model, inner.encode_special_tokens = (
            self._inner.model,
            self._inner.encode_special_tokens,
        )
        own = [inner.normalizer] if inner.normalizer else []
        inner.normalizer = steps.Sequence([steps.Replace(self.BREAK, ""), *own])
        return inner

    def _encodings(self, encode: Callable[..., list[Any]], texts: list[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # as when a word is unknown and there is no token for that
            raise UsageError(
                f"The tokenizer {self._path} can't encode the text: {error}."
            ) from error

    def added_tokens(self) -> dict[str, int]:
        return self._added

    def special_tokens(self) -> list[str]:
        return [
            one["content"] for one in self._definition.get("added_tokens", []) if one.get("special")
        ]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._inner.decode([int(token) for token in ids], skip_special_tokens=False))

    def byte_length(self, token: int) -> int:
        # The steps that encode say what a token stands for. A decoder may be absent, or tidy up.
        spelling, model = self._inner.id_to_token(token), self._definition["model"]
        if spelling is None or spelling in self._added:
            return 0 if spelling is None or spelling in self._special else len(spelling.encode())
        if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
            return 1
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        if prefix and spelling.startswith(prefix):
            spelling = spelling.removeprefix(prefix)
        elif suffix and spelling.endswith(suffix):
            spelling = spelling.removesuffix(suffix) + " " * spelling[0].isalnum()
        elif self._has_whole_words:
            spelling = " " * spelling[0].isalnum() + spelling  # the split into words dropped it
        if "ByteLevel" in self._steps:  # it spells each byte with one letter
            return len(spelling)
        return len(spelling.replace(self._space or " ", " ").encode())

    def count_bytes(self, inputs: Tokens, targets: Tokens) -> int:
        total = super().count_bytes(inputs, targets)
        # A vocabulary that lacks its own sign for a space spells that in several fallback bytes.
        if self._spelled_space:
            *first, last = self._spelled_space
            ends_a_space = targets == last
            for back, token in enumerate(reversed(first)):
                ends_a_space &= np.roll(inputs, back) == token
            total -= len(first) * int(ends_a_space.sum())
        if self._opens_with_a_space:  # each document gets one, which its text doesn't have
            opening = self.start[-1] if self.start else self.end
            firsts = targets[(inputs == opening) & (targets >= 0)].tolist()
            total -= sum(self.byte_length(token) > 0 for token in firsts)
        return total

    @cached_property
    def _special(self) -> set[str]:
        return set(self.special_tokens())

    @cached_property
    def _steps(self) -> dict[str, list[dict[str, Any]]]:
        """The steps of its normalizer and its pre-tokenizer, by their types."""
        steps: dict[str, list[dict[str, Any]]] = {}
        pending = [self._definition.get(part) for part in ("normalizer", "pre_tokenizer")]
        for step in filter(None, pending):
            pending += step.get("normalizers", []) + step.get("pretokenizers", [])
            steps.setdefault(step.get("type"), []).append(step)
        return steps

    @cached_property
    def _space(self) -> str:
        """The sign that stands for a space in its vocabulary, such as ▁. It may have none."""
        signs = [step["replacement"] for step in self._steps.get("Metaspace", [])]
        replacing = self._steps.get("Replace", [])
        signs += [one["content"] for one in replacing if " " in one["pattern"].values()]
        signs += [" "] * ("ByteLevel" in self._steps)
        return next(filter(None, signs), "")

    @cached_property
    def _spelled_space(self) -> list[int]:
        if not self._definition["model"].get("byte_fallback"):
            return []
        ids = [self._inner.token_to_id(f"<0x{byte:02X}>") for byte in self._space.encode()]
        return [] if None in ids or self._inner.token_to_id(self._space) is not None else ids

    @cached_property
    def _opens_with_a_space(self) -> bool:
        return self._has_whole_words or len(self._prepared("a")) > 1

    @cached_property
    def _has_whole_words(self) -> bool:
        """Whether a token without a prefix opens a word, and so stands for a space too."""
        model = self._definition["model"]
        splits = model.get("continuing_subword_prefix") or model.get("type") == "WordLevel"
        return bool(splits) and not self._space

    def definition(self) -> dict[str, Any]:
        return self._definition  # as it was read: the library's own copy rounds Unigram scores

    def settings(self) -> dict[str, Any]:
        return self._settings

    def source_files(self) -> Files:
        return self._files

    def dropped(self, text: str) -> Counter[str]:
        # Only BPE with no unknown token drops text. The rest use that token, or raise an error.
        if self._definition["model"].get("unk_token") or "merges" not in self._definition["model"]:
            return Counter()
        # Most text is ASCII, which is far quicker to sift as bytes.
        rest = text.encode(errors="surrogatepass").translate(None, self._kept_ascii)
        if not (doubtful := set(rest.decode(errors="surrogatepass")) - self._kept):
            return Counter()
        for one in doubtful - self._lacking:
            (self._lacking if self._has_no_token(one) else self._kept).add(one)
        self._kept_ascii += "".join(filter(str.isascii, doubtful & self._kept)).encode()
        if lacking := doubtful & self._lacking:
            text = self._any_added.sub("", text)  # added tokens are matched whole, so they are kept
        return +Counter({one: text.count(one) for one in lacking})

    def _has_no_token(self, text: str) -> bool:
        """Text that the normalizer or the pre-tokenizer removes is not counted as lost."""
        return not all(self._inner.model.tokenize(symbol) for symbol in self._prepared(text))

    def _prepared(self, text: str) -> str:
        """The text as its vocabulary spells it."""
        inner = self._inner
        if inner.normalizer:
            text = inner.normalizer.normalize_str(text)
        if inner.pre_tokenizer:
            text = "".join(word for word, _ in inner.pre_tokenizer.pre_tokenize_str(text))
        return text

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._added)))
