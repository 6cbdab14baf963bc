"""What a benchmark measures: a running endpoint, or a model of a fleet file that it starts itself."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from cluster.bench.servers import fleet_server
from cluster.bench.single import only_model
from cluster.bench.traffic import Endpoint
from cluster.common.processes import owning_descendants
from cluster.local.foreground import download, runnable_fleet
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model, parse_k


@dataclass(frozen=True)
class BenchSubject:
    target: str
    model: str | None
    k: str | None
    lookup: bool = True

    @property
    def is_url(self) -> bool:
        return bool(re.match(r"https?://|[\w.-]+:\d+(/|$)", self.target))

    def local_model(self) -> Model:
        models = runnable_fleet(self.target).models
        named = [model for model in models if self.model in (None, model.name)]
        if len(named) != 1:
            raise UserError(f"choose with --model among {', '.join(model.name for model in models)}")
        model = named[0]
        if model.speculation and not self.lookup:
            model = model.model_copy(
                update={"speculation": model.speculation.model_copy(update={"lookup": False})}
            )
        if self.k is None:
            return download(model)
        if model.speculation is None:
            raise UserError(f"--k needs `speculation`, and {model.name} has none")
        try:
            k = parse_k(self.k)
        except ValueError as error:
            raise UserError(f"--k: {error}") from None
        if k != "adaptive" and k > model.speculation.max_k:
            raise UserError(f"--k is {k}, above max_k, which is {model.speculation.max_k}")
        return download(
            model.model_copy(update={"speculation": model.speculation.model_copy(update={"k": k})})
        )

    @contextlib.contextmanager
    def endpoint(self) -> Iterator[Endpoint]:
        if not self.is_url:
            model = self.local_model()
            with owning_descendants(), fleet_server(Fleet(models=[model])) as server:
                yield Endpoint(server.url, model.name)
        elif not self.lookup:
            raise UserError("--no-lookup needs a fleet file; a running fleet keeps its own setting")
        elif self.k is None:
            yield Endpoint(self.target, self.model or only_model(self.target))
        else:
            raise UserError("a benchmark leaves a running fleet's K alone; set it with `specfleet k`")
