"""What --plugin loads: logits processors, and hooks on TorchServe's and DJL's routes."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from headstart.errors import EngineError, RequestError, SettingsError
from headstart.imports import import_object

_HOOKS = "parse_request", "format_reply"


class Plugins:
    """The loaded plugins. Each is given as `module:object`, and goes by the object's name."""

    def __init__(self, specs: Iterable[str] = ()) -> None:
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
        """Look up a logits processor. A request can only name a loaded one, never import one."""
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
    """The hooks of one request. A plugin that is a class gets a new instance for each."""

    def __init__(self, plugins: Mapping[str, Any]) -> None:
        self._plugins = {
            name: _call_plugin(name, each) if inspect.isclass(each) else each
            for name, each in plugins.items()
        }

    def parse_request(self, body: bytes, headers: Mapping[str, str], model: str) -> object:
        """Pass the body through each plugin in turn. Return None if none has this hook."""
        parsed = None
        for name, plugin in self._plugins.items():
            if hook := getattr(plugin, "parse_request", None):
                parsed = _call_plugin(
                    name, hook, body if parsed is None else parsed, headers, model
                )
        return parsed

    def format_reply(self, reply: object) -> object:
        """Pass a reply through the plugins in reverse. One that returns None drops it."""
        for name, plugin in reversed(self._plugins.items()):
            if reply is not None and (hook := getattr(plugin, "format_reply", None)):
                reply = _call_plugin(name, hook, reply)
        return reply


def _call_plugin(name: str, function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except RequestError:
        raise
    except (Exception, SystemExit) as error:
        raise EngineError(f"The plugin {name} raised {type(error).__name__}.") from error
