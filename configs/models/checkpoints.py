"""Checkpoints in a folder or on the model hub. The hub is asked only for what is not on disk."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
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
    matching,
    missing_side_files,
    missing_weights,
    module_folders,
)
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model, is_true
from configs.schema.pool import PoolModel

HUB_TIMEOUT_S = 20

_LARGEST_CONFIG = 32 << 20
_WEIGHT_PATTERNS = ("*.safetensors", "*.bin")
_USUAL_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "pt", "runai_streamer")


class HubUnreachable(UserError):
    """The hub cannot be reached. The checkpoint itself may be fine."""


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
            missing += missing_weights(folder, published, is_download=not self.is_folder)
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
            return sum(path.stat().st_size for path in _weights_in(folder))
        return sum(self._weights_among(self._files_on_hub(self.revision)).values())

    def fetch(self) -> Path:
        """The checkpoint's folder, after downloading (or resuming) whatever it lacks."""
        folder = self.pin()
        if not self.is_folder and self.missing_files():
            files = self._files_on_hub(folder.name)
            wanted = [*matching(files, *SIDE_FILES), *self._weights_among(files)]
            with self._asking_hub():
                listing = _listing(folder)
                listing.parent.mkdir(exist_ok=True)
                listing.write_text("\n".join(wanted), encoding="utf-8")
                for file in wanted:  # In this thread, so that Ctrl-C interrupts it.
                    hub.hf_hub_download(self.name, file, revision=folder.name)
            for module in module_folders(folder):
                for file in self._files_on_hub(folder.name, module):
                    with self._asking_hub():
                        hub.hf_hub_download(self.name, file, revision=folder.name)
        self.require_whole()
        return folder

    def without_weights(self, scratch: Path) -> Path:
        """A folder with all but the weights. Downloads go to `scratch`, so that they pin no commit."""
        if config := self._config_on_disk():
            return config.parent
        with self._asking_hub():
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
        with self._asking_hub():
            return Path(hub.hf_hub_download(self.name, "config.json", revision=self.revision)).parent

    def missing_bytes(self) -> int:
        """What `fetch` would download. It fails as `fetch` would on a gated model or a dead hub."""
        if self.is_folder:
            self.require_whole()
        if self.on_disk():
            return 0
        folder = self.pin()
        weights = self._weights_among(self._files_on_hub(folder.name))
        return max(1, sum(size for file, size in weights.items() if not (folder / file).exists()))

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
        with self._asking_hub():
            cached = hub.try_to_load_from_cache(self.name, "config.json", revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def _config_from_hub(self, timeout_s: float) -> ModelConfig:
        """One request. The hub client's download makes three, and tries a dead hub for half a minute."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        with self._asking_hub():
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

    def _files_on_hub(self, revision: str | None, subfolder: str | None = None) -> dict[str, int]:
        """The size of each file at the top of the repository, or of one of its folders."""
        with self._asking_hub():
            entries = hub.list_repo_tree(self.name, subfolder, revision=revision)
            return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}

    def _weights_among(self, files: dict[str, int]) -> dict[str, int]:
        for pattern in _WEIGHT_PATTERNS:
            if weights := matching(files, pattern):
                return {file: files[file] for file in weights}
        raise UserError(f"{self.name} holds no weights in safetensors or PyTorch format")

    @contextmanager
    def _asking_hub(self) -> Iterator[None]:
        try:
            yield
        except HFValidationError:
            raise UserError(f"{self.name!r} is neither a folder nor a hub name such as owner/model") from None
        except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the OS's.
            answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = getattr(answer, "status_code", None)
            if status in (401, 403, 404):
                raise UserError(
                    f"the model hub has no {self.name} for you (HTTP {status}); "
                    "check the name, and set HF_TOKEN if it is gated or private"
                ) from None
            if isinstance(error, OSError) and error.filename:
                raise UserError(f"cannot store {self.name}: {error}; set HF_HOME to another folder") from None
            raise self._unreachable(str(error).partition("\n")[0]) from None

    def _unreachable(self, cause: str) -> HubUnreachable:
        cause = "HF_HUB_OFFLINE is set" if hub_constants.HF_HUB_OFFLINE else cause
        return HubUnreachable(f"{self.name} is not on disk, and cannot be downloaded: {cause}")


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
            outcomes[checkpoint] = checkpoint._unreachable(f"the hub did not answer in {timeout_s:g} s")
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
    engine = model.engine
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
            has_usual_weights=(engine.get("load_format") or "auto") in _USUAL_LOAD_FORMATS,
        )
        for name, own, has_tokenizer in zip(model.checkpoints, options, (tokenizes, False), strict=False)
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


def _weights_in(folder: Path) -> list[Path]:
    return next((found for pattern in _WEIGHT_PATTERNS if (found := sorted(folder.glob(pattern)))), [])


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
