"""serving/1/ is a SavedModel for TF-Serving."""

from dataclasses import dataclass
from pathlib import Path

from kerf.targets.base import Target
from kerf.targets.serving import publishing


class Serving(Target):
    @dataclass(frozen=True)
    class Options(Target.Options):
        serving_dir: str | None = None

    name, filename = "serving", "serving"
    companions = (publishing.REQUEST,)
    timed = True
    _published: Path | None = None

    @property
    def required_by(self) -> str | None:
        return "serving_dir" if self.options.serving_dir else None

    def check(self) -> None:
        if self.options.serving_dir:
            publishing.check_model_directory(Path(self.options.serving_dir).expanduser())

    def publish(self, folder: Path) -> None:
        directory = Path(self.options.serving_dir).expanduser()
        self._published = publishing.publish(folder / self.filename / "1", directory)

    def instructions(self, model_name: str, folder: Path) -> list[str]:
        directory = self._published.parent if self._published else folder / self.filename
        added = (
            [f"Added version {self._published.name} to --serving_dir."] if self._published else []
        )
        return [*added, publishing.commands(model_name, directory, folder / publishing.REQUEST)]
