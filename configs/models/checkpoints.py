"""Checkpoints in a folder or on the model hub. The hub is asked only for what is not on disk."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants as hub_constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HFValidationError

from configs.errors import UserError
from configs.models.checkpoint_files import (
    SIDE_FILES,
    TOKENIZER,
    files_in,
    matching,
    missing_side_files,
    missing_weights,
    module_folders,
    weights_among,
)
from configs.models.companions import Companion, companions_of, remote_code
from configs.models.hub_client import asking_hub, cached, download, files_on_hub, unreachable
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model, is_true
from configs.schema.pool import PoolModel

HUB_TIMEOUT_S = 20

_LARGEST_CONFIG = 32 << 20
_USUAL_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "pt", "runai_streamer")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A hub name, or an absolute folder."""
    revision: str | None = None
    has_tokenizer: bool = True
    """A drafter uses its target's, so it may come without one."""
    runs_code: bool = False
    """Whether its own Python files are trusted, and so are needed."""
    has_usual_weights: bool = True
    """With a `load_format` such as `dummy`, its index does not say which files vLLM reads."""
    reads_consolidated: bool = True
    """Whether vLLM takes weights in Mistral's own format, if it finds any."""
    companions: tuple[Companion, ...] = ()

    def on_disk(self) -> Path | None:
        """Its own folder, or else its download if that is whole."""
        config = self._config_on_disk()
        if config is None:
            return None
        return config.parent if self.is_folder or not self.missing_files() else None

    def missing_files(self) -> list[str]:
        """What its folder or its download still lacks."""
        config = self._config_on_disk()
        if config is None:
            return ["config.json"]
        folder, begun = config.parent, _begun(config.parent)
        published = begun or _published(folder)
        missing = [file for file in begun if not (folder / file).is_file()]
        if self.has_usual_weights or not self.is_folder:
            missing += missing_weights(folder, published, not self.is_folder, self.reads_consolidated)
        missing += missing_side_files(folder, published, self.has_tokenizer, self.runs_code)
        return list(dict.fromkeys(missing))

    def require_whole(self) -> None:
        missing = self.missing_files()
        listed = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if missing[3:] else "")
        if missing == [TOKENIZER]:
            raise UserError(
                f"{self.name} holds no tokenizer; add its files, or set `tokenizer` under `engine`"
            )
        if missing and self.is_folder:
            raise UserError(f"the folder {self.name} lacks all or part of {listed}; finish copying it")
        if missing:
            raise UserError(f"{self.name} lacks {listed} on the hub; name another `revision`, or a folder")

    def config(self) -> dict[str, Any]:
        """`config.json`, with a multimodal model's text settings brought to the top."""
        return dict(self.model_config().values)

    def model_config(self, timeout_s: float = HUB_TIMEOUT_S) -> ModelConfig:
        outcome = read_configs([self], timeout_s)[self]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def weight_bytes(self) -> int:
        if folder := self.on_disk():
            weights = weights_among(files_in(folder), self.reads_consolidated)
            return sum((folder / file).stat().st_size for file in weights)
        return sum(self._weights_among(files_on_hub(self.name, self.revision)).values())

    def fetch(self) -> Path:
        """The checkpoint's folder, after downloading (or resuming) whatever it lacks."""
        folder = self.pin()
        if not self.is_folder and self.missing_files():
            files = files_on_hub(self.name, folder.name)
            wanted = [*matching(files, *SIDE_FILES), *self._weights_among(files)]
            with asking_hub(self.name):
                listing = _listing(folder)
                listing.parent.mkdir(exist_ok=True)
                listing.write_text("\n".join(wanted), encoding="utf-8")
            for file in wanted:
                download(self.name, file, folder.name)
            for module in module_folders(folder):
                for file in files_on_hub(self.name, folder.name, module):
                    download(self.name, file, folder.name)
        self.require_whole()
        for companion in self._companions(folder):
            companion.fetch()
        return folder

    def without_weights(self, scratch: Path) -> Path:
        """A folder with all but the weights. Downloads go to `scratch`, so that they pin no commit."""
        if config := self._config_on_disk():
            return config.parent
        with asking_hub(self.name):
            folder = hub.snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=scratch,
                allow_patterns=[*SIDE_FILES],
                ignore_patterns=["*/*", "*.index.json"],
            )
        return Path(folder)

    def pin(self) -> Path:
        """Its folder, with at least config.json. The cache keeps the commit, so later calls stay at it."""
        if config := self._config_on_disk():
            return config.parent
        return download(self.name, "config.json", self.revision).parent

    def missing_bytes(self) -> int:
        """What `fetch` would download. It fails as `fetch` would on a gated model or a dead hub."""
        if self.is_folder:
            self.require_whole()
        folder = self.pin()
        others = sum(companion.missing_bytes() for companion in self._companions(folder))
        if self.on_disk():
            return others
        weights = self._weights_among(files_on_hub(self.name, folder.name))
        return others + max(1, sum(size for file, size in weights.items() if not (folder / file).exists()))

    def is_whole_folder(self) -> bool:
        return self.is_folder and Path(self.name, "config.json").is_file() and not self.missing_files()

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    def _config_on_disk(self) -> Path | None:
        if self.is_folder:
            if not Path(self.name).is_dir():
                raise UserError(f"the folder {self.name} does not exist")
            if not Path(self.name, "config.json").is_file():
                raise UserError(f"the folder {self.name} holds no config.json")
            return Path(self.name, "config.json")
        return cached(self.name, "config.json", self.revision)

    def _config_from_hub(self, timeout_s: float) -> ModelConfig:
        """One request. The hub client's download makes three, and tries a dead hub for half a minute."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        with asking_hub(self.name):
            answer = hub.get_session().get(
                hub.hf_hub_url(self.name, "config.json", revision=self.revision),
                headers=build_hf_headers(),
                timeout=timeout_s,
                follow_redirects=True,
            )
            answer.raise_for_status()
            if "html" in answer.headers.get("content-type", ""):
                raise ConnectionError("a web page answered in place of the hub")
        return _parsed(answer.content, f"{self.name}'s config.json", self.name)

    def _weights_among(self, files: dict[str, int]) -> dict[str, int]:
        if weights := weights_among(files, self.reads_consolidated):
            return {file: files[file] for file in weights}
        raise UserError(f"{self.name} holds no weights in safetensors or PyTorch format")

    def _companions(self, folder: Path) -> list[Companion]:
        return [*self.companions, *(remote_code(folder) if self.runs_code else ())]


def read_configs(
    checkpoints: Iterable[Checkpoint], timeout_s: float
) -> dict[Checkpoint, ModelConfig | UserError]:
    """Each checkpoint's config, or the error. Hub requests run in parallel and share `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    outcomes: dict[Checkpoint, ModelConfig | UserError] = {}

    def ask_hub(checkpoint: Checkpoint) -> None:
        try:
            outcomes[checkpoint] = checkpoint._config_from_hub(2 * timeout_s)
        except UserError as error:
            outcomes[checkpoint] = error

    threads = []
    for checkpoint in checkpoints:
        try:
            if path := checkpoint._config_on_disk():
                with path.open("rb") as file:
                    outcomes[checkpoint] = _parsed(file.read(_LARGEST_CONFIG), str(path), checkpoint.name)
                continue
            outcomes[checkpoint] = unreachable(checkpoint.name, f"the hub did not answer in {timeout_s:g} s")
            if not hub_constants.HF_HUB_OFFLINE:
                # A name lookup or a trickling answer outlasts any timeout, so nothing waits for this thread.
                threads.append(threading.Thread(target=ask_hub, args=[checkpoint], daemon=True))
        except OSError as error:
            outcomes[checkpoint] = UserError(f"cannot read {error.filename}: {error.strerror}")
        except UserError as error:
            outcomes[checkpoint] = error
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return dict(outcomes)


def _parsed(content: bytes, place: str, name: str) -> ModelConfig:
    if json.detect_encoding(content) != "utf-8":
        raise UserError(f"vLLM cannot read {place}; save it as UTF-8, without a byte-order mark (BOM)")
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not a model's configuration: {error}; download it again") from None
    if not isinstance(values, dict):
        raise UserError(f"{place} is not a model's configuration: it holds no keys; download it again")
    return ModelConfig.of(values, name)


def checkpoints_of(model: Model) -> list[Checkpoint]:
    """The target, then its drafter if it has one, each at the revision that its `engine` names."""
    engine, load_format = model.engine, model.engine.get("load_format") or "auto"
    options = (engine, model.speculation.engine if model.speculation else {})
    tokenizes = not (
        isinstance(model, PoolModel) or engine.get("tokenizer") or is_true(engine.get("skip_tokenizer_init"))
    )
    return [
        Checkpoint(
            name,
            revision=str(own["revision"]) if own.get("revision") else None,
            has_tokenizer=has_tokenizer,
            runs_code=is_true(engine.get("trust_remote_code")),
            has_usual_weights=load_format in _USUAL_LOAD_FORMATS,
            reads_consolidated=load_format in ("auto", "mistral"),
            companions=companions,
        )
        for name, own, has_tokenizer, companions in zip(
            model.checkpoints, options, (tokenizes, False), (companions_of(model), ()), strict=False
        )
    ]


def fetched(model: Model) -> Model:
    """The model with its checkpoints on disk, and named by their folders."""
    return renamed(model, lambda checkpoint: str(checkpoint.fetch()))


def renamed(model: Model, name: Callable[[Checkpoint], str]) -> Model:
    target, *drafters = map(name, checkpoints_of(model))
    speculation = model.speculation
    if speculation and drafters:
        speculation = speculation.model_copy(update={"drafter": drafters[0]})
    return model.model_copy(update={"model": target, "speculation": speculation})


def _listing(snapshot: Path) -> Path:
    """Where `fetch` notes the files that it is about to download."""
    return snapshot.parent.parent / "specfleet" / snapshot.name


def _begun(folder: Path) -> list[str]:
    try:
        return _listing(folder).read_text(encoding="utf-8").splitlines() if _is_snapshot(folder) else []
    except OSError:
        return []


def _published(folder: Path) -> list[str]:
    """The repository's files, if the hub's client listed them as it downloaded for another program."""
    if _is_snapshot(folder):
        repository = folder.parent.parent
        name = repository.name.removeprefix("models--").replace("--", "/")
        with suppress(CachedRepoTreeNotFoundError, HFValidationError):
            files = hub.get_cached_repo_tree(name, revision=folder.name, cache_dir=repository.parent)
            return [file.path for file in files]
    return []


def _is_snapshot(folder: Path) -> bool:
    return folder.match("models--*/snapshots/*")
