"""The model of a fleet file that is trained for or evaluated, checked with any drafter or none."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from cluster.common.host import default_accelerator
from configs.checks.preflight import check_models
from configs.errors import UserError
from configs.load.loading import FleetFile, load_fleet
from configs.models.resolution import resolved
from configs.schema.fleet import Model, Speculation
from configs.schema.methods import METHODS


@dataclass(frozen=True)
class Subject:
    file: FleetFile
    model: Model

    @classmethod
    def load(cls, source: str, name: str | None) -> "Subject":
        file = load_fleet(source)
        models = file.fleet.defaulting_to(default_accelerator()).models
        named = [model for model in models if name in (None, model.name)]
        if len(named) != 1:
            raise UserError(f"choose with --model among {', '.join(model.name for model in models)}")
        return cls(file, named[0])

    def drafted_by(self, speculation: Speculation | None) -> Model:
        """The model with this speculation in place of its own, once it has passed the preflight."""
        model = self.model.model_copy(update={"speculation": speculation})
        index = [each.name for each in self.file.fleet.models].index(model.name)
        if problems := check_models(self.file.source, {index: model}).problems:
            raise UserError(*problems)
        return resolved(model)

    def with_drafter(self, drafter: str, option: str) -> Model:
        """`drafter` is a hub name, a folder, or a method that needs neither."""
        word, present = drafter.strip().lower(), self.model.speculation
        is_method = word in METHODS and not METHODS[word].needs_drafter and not Path(drafter).is_dir()
        given = {"method": word} if is_method else {"drafter": drafter}
        try:
            lookup = {"lookup": False} if present and not present.lookup else {}
            return self.drafted_by(Speculation.model_validate(given | lookup))
        except ValidationError:
            raise UserError(f"{option} {drafter!r:.80}: expected a hub name or a folder") from None
        except UserError as error:
            causes = (
                problem.partition(".speculation")[2].partition(": ")[2] or problem
                for problem in error.problems
            )
            raise UserError(*(f"{option} {drafter}: {cause}" for cause in causes)) from None

    def parent(self, head: str) -> str:
        """The checkpoint of a head to fine-tune. It must fit the target, but need not be servable here."""
        anywhere = self.model.model_copy(update={"accelerator": "gpu", "env": {}})
        return Subject(self.file, anywhere).with_drafter(head, "--from").checkpoints[-1]
