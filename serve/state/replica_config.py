"""A replica's model settings, which Serve is never given, because `env` and `engine` may hold secrets.

Serve shows a deployment's environment in Ray's dashboard and logs, and saves its arguments in its checkpoint.
So it is given only a version, under which the replica finds the model in the cluster's key-value store.
"""

import importlib.machinery
import importlib.util
import os
import pickle
import sys
from collections.abc import Collection, Mapping

from configs.errors import UserError
from configs.schema.fleet import Model
from serve.ray import environment
from serve.ray.store import MODELS

_VERSION_VARIABLE = "SPECFLEET_MODEL_VERSION"


def store(by_version: Mapping[str, Model]) -> None:
    for version, model in by_version.items():
        MODELS.put(version, pickle.dumps(model))


def keep_only(versions: Collection[str]) -> None:
    for stored in MODELS.list_keys():
        if stored not in versions:
            MODELS.delete(stored)


def load(version: str) -> Model:
    if not (model := _stored(version)):
        raise UserError("the cluster has lost this model's settings; run `specfleet deploy` again")
    return model


def startup_variables(version: str) -> dict[str, str]:
    """For a replica's runtime environment. They have Ray call `apply_env` as its process starts."""
    return environment.calling_at_start(f"{__name__}.apply_env") | {_VERSION_VARIABLE: version}


def apply_env() -> None:
    """Set the model's `env`. By the time of the constructor, huggingface_hub and others have read theirs."""
    if not (model := _stored(os.environ[_VERSION_VARIABLE])):
        return  # The constructor's error reaches the operator, and one from here would not.
    os.environ.update(model.env)
    # Python read PYTHONPATH before this, and `multiprocessing` gives its children this process's path.
    folders = list(filter(None, model.env.get("PYTHONPATH", "").split(os.pathsep)))
    sys.path[:0] = folders
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", folders)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _stored(version: str) -> Model | None:
    pickled = MODELS.get(version)
    return pickle.loads(pickled) if pickled else None
