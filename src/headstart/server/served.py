"""What the routes serve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from headstart.engine.runner import Runner
from headstart.errors import Fault, RequestError


@dataclass(frozen=True)
class Served:
    runner: Runner
    name: str
    plugins: Mapping[str, object] = field(default_factory=dict)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            raise RequestError(
                f"The model {name!r} is not served here. Ask for {self.name!r}.",
                "model",
                Fault.UNKNOWN_MODEL,
            )

    def processors(self, names: Sequence[str]) -> list[object]:
        """A request picks among what the operator loaded, and can import nothing itself."""
        for name in names:
            if name not in self.plugins:
                raise RequestError(
                    f"No logits processor is named {name!r}. Start the server with --plugin "
                    f"module:object. It has: {', '.join(self.plugins) or 'none'}.",
                    "logits_processors",
                )
        return [self.plugins[name] for name in names]
