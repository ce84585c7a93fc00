"""The code that the operator names: logits processors, and hooks on the old protocols."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from headstart.errors import EngineError, RequestError, SettingsError
from headstart.imports import import_object

_HOOKS = "parse_request", "format_reply"


class Plugins:
    def __init__(self, specs: Iterable[str] = ()) -> None:
        """Each is `module:object`, and goes by the object's name."""
        self._processors: dict[str, object] = {}
        self._hooks: dict[str, object] = {}
        for spec in dict.fromkeys(specs):
            name = spec.partition(":")[2]
            if name in self._processors or name in self._hooks:
                raise SettingsError(f"Two plugins are named {name}. Rename one.")
            plugin = import_object(spec, "--plugin")
            if any(hasattr(plugin, hook) for hook in _HOOKS):
                self._hooks[name] = plugin
            elif callable(plugin):
                self._processors[name] = plugin
            else:
                raise SettingsError(
                    f"--plugin {spec} is not callable. Name a function (token_ids, logits) -> "
                    f"logits, or a class with {' or '.join(_HOOKS)}."
                )

    def processor(self, name: str) -> object:
        """A request picks among what the operator loaded, and can import nothing itself."""
        if name not in self._processors:
            raise RequestError(
                f"No logits processor is named {name!r}. Start the server with --plugin "
                f"module:object. It has: {', '.join(self._processors) or 'none'}.",
                "logits_processors",
            )
        return self._processors[name]

    def hooks(self) -> "Hooks":
        return Hooks(self._hooks)


class Hooks:
    """For one request. A plugin that is a class gets an instance for it."""

    def __init__(self, plugins: Mapping[str, Any]) -> None:
        self._plugins = {
            name: _guarded(name, each) if inspect.isclass(each) else each
            for name, each in plugins.items()
        }

    def parse_request(self, body: bytes, headers: Mapping[str, str], model: str) -> object:
        """None if no plugin has this hook."""
        parsed = None
        for name, plugin in self._plugins.items():
            if hook := getattr(plugin, "parse_request", None):
                parsed = _guarded(name, hook, body if parsed is None else parsed, headers, model)
        return parsed

    def format_reply(self, reply: object) -> object:
        for name, plugin in reversed(self._plugins.items()):
            if reply is not None and (hook := getattr(plugin, "format_reply", None)):
                reply = _guarded(name, hook, reply)
        return reply


def _guarded(name: str, function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except RequestError:
        raise
    except (Exception, SystemExit) as error:
        raise EngineError(f"The plugin {name} raised {type(error).__name__}.") from error
