"""What one rank does when told. Rank 0 obeys its own commands through the same code."""

from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from headstart.backends.base import Backend, BackendConfig, Batch
from headstart.backends.choice import build
from headstart.backends.tensor_parallel.channel import Message
from headstart.checkpoint.base import Source
from headstart.checkpoint.layouts import open_checkpoint
from headstart.checkpoint.locate import locate
from headstart.errors import ModelError, SettingsError
from headstart.machine import RankInfo
from headstart.model.config import read_config
from headstart.model.reader import read_model
from headstart.model.sharding import shard
from headstart.settings import Settings

REFUSALS = {error.__name__: error for error in (ModelError, SettingsError)}

_SOURCE = TypeAdapter(Source)
_PLAIN_FIELDS = "context", "reserved_bytes", "observes_keys", "after_rope"


def describe(source: Source, backend_config: BackendConfig) -> Message:
    """The arguments of `load`."""
    words = {
        "source": _SOURCE.dump_python(source, mode="json"),
        "settings": backend_config.settings.model_dump(mode="json"),
        **{name: getattr(backend_config, name) for name in _PLAIN_FIELDS},
    }
    return Message([words], [] if backend_config.bases is None else [backend_config.bases])


class Rank:
    def __init__(self, place: RankInfo, all_reduce: Callable[[Any], None]) -> None:
        self._place, self._all_reduce = place, all_reduce
        self.shares: dict[int, Backend] = {}  # by the model's number

    def obey(self, command: Message) -> Message:
        (verb, number, *words), arrays = command
        if verb == "load":
            return self._load(number, *words, *arrays)
        if verb == "unload":
            self.shares.pop(number, None)
            return Message()
        share = self.shares[number]
        match verb:
            case "step":
                share.step(Batch(*arrays))
            case "warm_up" | "copy_page" | "map_pages" | "import_page":
                getattr(share, verb)(*words, *arrays)
            case "compute_logits" | "export_page" | "key_moments":
                return Message(arrays=[getattr(share, verb)(*words)])
            case "numerics":
                return Message(share.numerics().hex())
            case "measure_ceilings":
                return Message(share.measure_ceilings())
            case "take_stages":
                return Message(share.take_stages())
        return Message()

    def _load(self, number: int, given: dict[str, Any], bases: Any = None) -> Message:
        source = _SOURCE.validate_python(given["source"])
        backend_config = BackendConfig(
            Settings(**given["settings"]),
            bases=bases,
            place=self._place,
            all_reduce=self._all_reduce,
            **{name: given[name] for name in _PLAIN_FIELDS},
        )
        try:
            model = read_model(open_checkpoint(locate(source, vet=read_config), source))
            share = build(shard(model, self._place.rank, self._place.ranks), backend_config)
        except (ModelError, SettingsError) as error:
            return Message({"refusal": type(error).__name__, "reason": str(error)})
        except (MemoryError, RuntimeError) as error:  # which must not end the other models' ranks
            reason = f"{error!r}. If memory ran out, lower kv_tokens."
            return Message({"refusal": SettingsError.__name__, "reason": reason})
        self.shares[number] = share
        sizes = "num_pages", "page_bytes", "weight_bytes"
        return Message({name: getattr(share, name) for name in sizes})
