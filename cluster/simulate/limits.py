"""Why a model could not serve the requests that it is to be simulated or planned for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autoscale.simulation.engine import Lengths
from cluster.simulate.engines import device_name, memory_problems
from cluster.simulate.sizes import known_context
from configs.checks import files
from configs.checks import lengths as length_checks
from configs.checks.preflight import QUICK_HUB_TIMEOUT_S, findings_of
from configs.checks.setup import Setup, with_hf_overrides
from configs.models.checkpoints import checkpoints_of, read_configs
from configs.models.memory import parse_size
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model


def setups_of(models: Sequence[Model]) -> list[Setup]:
    """Reads each `config.json` that is available. The recipes' models can be simulated without one."""
    wanted = {checkpoint for model in models for checkpoint in checkpoints_of(model)}
    read = read_configs(wanted, QUICK_HUB_TIMEOUT_S)
    configs = {checkpoint: found for checkpoint, found in read.items() if isinstance(found, ModelConfig)}
    setups = []
    for model in models:
        target, *drafter = (configs.get(checkpoint) for checkpoint in checkpoints_of(model))
        setups.append(Setup(model, target and with_hf_overrides(target, model), next(iter(drafter), None)))
    return setups


def context_problems(setup: Setup, tokens: int) -> Iterator[str]:
    """`tokens` is a request's prompt and answer together."""
    model, request = setup.model, f"a request of {tokens:,} tokens"
    limit = parse_size(setup.engine.get("max_model_len"))
    if limit and tokens > limit:
        yield (
            f"the prompt and answer of {request} do not fit its max_model_len of {limit:,}; "
            "raise that, or lower --prompt-tokens or --answer-tokens"
        )
        return
    engine, env = model.engine | {"max_model_len": limit or tokens}, model.env if limit else {}
    asked = model.model_copy(update={"engine": engine, "env": env, "speculation": None})
    subject = "max_model_len" if limit else f"the prompt and answer of {request} do not fit"
    for finding in length_checks.context(Setup(asked, _target(setup))):
        yield f"{subject}: {finding.text}"


def estimate_problems(setup: Setup, lengths: Lengths) -> Iterator[str]:
    """What `specfleet check` would refuse on the simulated device, and what the known sizes rule out."""
    model = setup.model
    yield from context_problems(setup, lengths.prompt + lengths.answer)
    placed = replace(setup, model=model.model_copy(update={"accelerator": device_name(model)}))
    elsewhere = {*files.checkpoints(placed), *files.adapters(placed)}  # This host need not hold the weights.
    for finding in findings_of(placed):
        if finding.kind == "problems" and finding not in elsewhere:
            yield f"{'.'.join(map(str, finding.key))}: {finding.text}"
    yield from memory_problems(model, lengths, replace(setup, target=_target(setup)).context)


def _target(setup: Setup) -> ModelConfig:
    known = ModelConfig({"max_position_embeddings": known_context(checkpoints_of(setup.model)[0])})
    return setup.target or with_hf_overrides(known, setup.model)
