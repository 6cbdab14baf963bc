"""Which files a checkpoint's folder must hold before vLLM can load it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath

from configs.models.model_config import ModelConfig

SIDE_FILES = ("*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken", "*.py")
"""What is downloaded beside the weights."""
WEIGHTS, TOKENIZER = "its weights", "its tokenizer"
"""What messages call missing files whose names are unknown."""

_INDEXES = {  # In the order that vLLM prefers them.
    "consolidated*.safetensors": "consolidated.safetensors.index.json",
    "*.safetensors": "model.safetensors.index.json",
    "*.bin": "pytorch_model.bin.index.json",
    "*.pt": "",
}
_TOKENIZERS = ("tokenizer.*", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_QUANTIZATION_FILES = ("hf_quant_config.json", "quant_config.json", "quantize_config.json")
_TARGET_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.j*"),
    *("preprocessor_config.json", "processor_config.json"),
)
_NUMBERED_SHARD = re.compile(r"(.*?)(\d+)(-of-(\d{1,5})\.\w+)")
_UNCOUNTED_SHARD = re.compile(r"(?!.*-of-).*\d\.\w+")
_LARGEST_HEADER = 100_000_000  # The format's own limit.


def matching(files: Iterable[str], *patterns: str) -> list[str]:
    """The top-level files that match any of the patterns."""
    return sorted(file for file in files if "/" not in file and any(map(PurePath(file).match, patterns)))


def files_in(folder: Path) -> set[str]:
    """The files of a folder, without broken links."""
    return {path.name for path in folder.glob("*") if path.is_file()}


def weights_among(files: Iterable[str], reads_consolidated: bool) -> list[str]:
    """The one set that vLLM loads. Mistral publishes two."""
    usable = _usable(files, reads_consolidated)
    return next(filter(None, (matching(usable, pattern) for pattern in list(_INDEXES)[:-1])), [])


def _usable(files: Iterable[str], reads_consolidated: bool) -> set[str]:
    return {file for file in files if reads_consolidated or not file.startswith("consolidated")}


def missing_weights(
    folder: Path, published: Collection[str], is_download: bool, reads_consolidated: bool = True
) -> list[str]:
    """`published` is the repository's files, if they are known. A download's files are never cut short."""
    present = files_in(folder)
    known = _usable(present | set(published), reads_consolidated) - {"training_args.bin"}
    pattern = next((each for each in _INDEXES if matching(present & known, each)), None)
    if pattern is None:
        return next(filter(None, (_shards_in(folder / index) for index in _INDEXES.values())), [WEIGHTS])
    index = _INDEXES[pattern]
    if index in known:
        shards = _shards_in(folder / index)
        if not shards:
            return [index]
    else:
        files = matching(known, pattern)
        if is_download and not published and any(map(_UNCOUNTED_SHARD.fullmatch, files)):
            return [index]
        shards = sorted({shard for file in files for shard in _series(file, known)})
    return [
        shard
        for shard in shards
        if shard not in present or (not is_download and _is_cut_short(folder / shard))
    ]


def missing_side_files(
    folder: Path, published: Collection[str], has_tokenizer: bool, runs_code: bool
) -> list[str]:
    """Without some of these files vLLM still starts, but stops or samples incorrectly."""
    present = files_in(folder)
    needed = set(matching(published, *_QUANTIZATION_FILES, *(_TARGET_FILES if has_tokenizer else ())))
    if runs_code:
        needed.update(matching(published, "*.py"))
    if has_tokenizer:
        tokenizers = matching(present, *_TOKENIZERS)
        references = code_references(folder / "tokenizer_config.json") if runs_code else ()
        own_tokenizer = {file for repository, file in references if not repository}
        needed |= own_tokenizer
        if not tokenizers and not own_tokenizer:
            needed.add(TOKENIZER)
        elif tokenizers == ["vocab.json"] and not own_tokenizer:
            needed.add("merges.txt")
    return sorted(needed - present) + missing_module_files(folder)


def module_folders(folder: Path) -> dict[str, str]:
    """The kind of each pooling or projection layer that sentence-transformers keeps in a subfolder."""
    modules = _parse(folder / "modules.json")
    listed = (
        [ModelConfig(each) for each in modules if isinstance(each, dict)] if type(modules) is list else []
    )
    kinds = {each.text("path"): each.text("type").rpartition(".")[2] for each in listed}
    return {path: kind for path, kind in kinds.items() if path and kind in ("Pooling", "Dense")}


def missing_module_files(folder: Path) -> list[str]:
    """Without them vLLM pools in another way, and its embeddings are wrong."""
    missing = []
    for path, kind in module_folders(folder).items():
        present = files_in(folder / path)
        if "config.json" not in present:
            missing.append(f"{path}/config.json")
        if kind == "Dense" and present.isdisjoint(("model.safetensors", "pytorch_model.bin")):
            missing.append(f"{path}/model.safetensors")
    return missing


def _parse(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _read(path: Path) -> ModelConfig:
    content = _parse(path)
    return ModelConfig(content if isinstance(content, dict) else {})


def _shards_in(index: Path) -> list[str]:
    return sorted({file for file in _read(index).section("weight_map").values.values() if type(file) is str})


def _series(file: str, known: Collection[str]) -> list[str]:
    """Every shard that a name such as `model-00002-of-00004.safetensors` implies."""
    match = _NUMBERED_SHARD.fullmatch(file)
    if not match:
        return [file]
    stem, number, ending, count = match.groups()
    names = [f"{stem}{n:0{len(number)}}{ending}" for n in range(int(count) + 1)]
    if names[0] not in known:
        return names[1:]
    return names if names[-1] in known else names[:-1]


def code_references(config: Path) -> Iterator[tuple[str, str]]:
    """The repository and file of each class that `auto_map` names. The repository is "" for its own."""
    for entry in _read(config).section("auto_map").values.values():
        for reference in entry if isinstance(entry, list) else [entry]:
            if isinstance(reference, str):
                repository, _, name = reference.rpartition("--")
                yield repository, f"{name.partition('.')[0]}.py"


def _is_cut_short(shard: Path) -> bool:
    """Whether a shard is truncated, as after an interrupted copy or a clone without Git LFS."""
    try:
        with shard.open("rb") as file:
            start = file.read(9)
            if len(start) < 9 or start == b"version h":
                return True
            length = int.from_bytes(start[:8], "little")
            if shard.suffix != ".safetensors" or start[8:] != b"{" or length > _LARGEST_HEADER:
                return False
            tensors = json.loads(b"{" + file.read(length - 1))
        ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
        return bool(shard.stat().st_size < 8 + length + max(ends, default=0))
    except (OSError, ValueError, LookupError, TypeError):
        return True
