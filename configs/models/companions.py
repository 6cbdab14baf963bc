"""Files that a model needs from other repositories: a tokenizer, a config, adapters and remote code.

vLLM is given their hub names, and finds them in the cache.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from configs.errors import UserError
from configs.models.checkpoint_files import SIDE_FILES, code_references, matching
from configs.models.hub_client import cached, download, files_on_hub
from configs.schema.fleet import Model

_TOKENIZER_MARKS = ("tokenizer_config.json", "tokenizer.json", "tekken.json", "params.json")


@dataclass(frozen=True)
class Companion:
    name: str
    revision: str | None
    patterns: tuple[str, ...]
    marks: tuple[str, ...]
    """These files are downloaded last, so any of them shows that the rest is there."""

    def is_on_disk(self) -> bool:
        return any(cached(self.name, mark, self.revision) for mark in self.marks)

    def missing_bytes(self) -> int:
        return 0 if self.is_on_disk() else max(1, sum(self._files().values()))

    def fetch(self) -> None:
        if not self.is_on_disk():
            for file in sorted(self._files(), key=self.marks.__contains__):
                download(self.name, file, self.revision)

    def _files(self) -> dict[str, int]:
        sizes = files_on_hub(self.name, self.revision)
        if sizes.keys().isdisjoint(self.marks):
            raise UserError(f"{self.name} has no {self.marks[0]} on the hub; check the name")
        return {file: sizes[file] for file in matching(sizes, *self.patterns)}


def companions_of(model: Model) -> tuple[Companion, ...]:
    """Those that its `engine` names."""
    engine = model.engine
    revision = str(engine["revision"]) if engine.get("revision") else None
    of_tokenizer = str(engine["tokenizer_revision"]) if engine.get("tokenizer_revision") else None
    named = [
        Companion(str(engine.get("tokenizer")), of_tokenizer or revision, SIDE_FILES, _TOKENIZER_MARKS),
        Companion(str(engine.get("hf_config_path")), revision, SIDE_FILES, ("config.json",)),
        *(Companion(path, None, ("*",), ("adapter_config.json",)) for path in model.adapters.values()),
    ]
    return tuple(
        each
        for each in named
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", each.name) and not Path(each.name).exists()
    )


def remote_code(folder: Path) -> Iterator[Companion]:
    """What a checkpoint's `auto_map` takes from other repositories, as in `owner/model--module.Class`."""
    for config in ("config.json", "tokenizer_config.json"):
        for repository, module in code_references(folder / config):
            if repository:
                yield Companion(repository, None, ("*.py",), (module,))
