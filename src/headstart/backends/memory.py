"""How much of a device's memory the weights and the K/V pool take."""

from typing import NamedTuple, Self

from headstart import machine
from headstart.backends.base import PAGE_TOKENS, BackendConfig
from headstart.errors import SettingsError

_DEVICE_SHARE, _HOST_SHARE = 0.8, 0.5
_DEVICE_RESERVE = 1500 * 10**6  # for a step's activations, for graphs and for libraries
_DEFAULT_POOL_TOKENS = 65_536


class Memory(NamedTuple):
    usable: int
    pool_share: float  # of what the weights leave
    owner: str  # for people to read, with {} for the amount

    @classmethod
    def of_host(cls, backend_config: BackendConfig) -> Self:
        usable = (
            machine.usable_memory() - backend_config.reserved_bytes
        ) // backend_config.place.local_ranks
        others = (
            f" beside its other models' {backend_config.reserved_bytes // 10**6} MB"
            if backend_config.reserved_bytes
            else ""
        )
        return cls(usable, _HOST_SHARE, "this process may use {} MB" + others)

    @classmethod
    def of_device(cls, free: int) -> Self:
        return cls(free - _DEVICE_RESERVE, _DEVICE_SHARE, "the device has {} MB to spare")

    def pool_pages(self, backend_config: BackendConfig, weight_bytes: int, page_bytes: int) -> int:
        """By default eight full contexts, or room for many short ones, if they fit."""
        if backend_config.settings.kv_tokens:
            return pages_for(backend_config.settings.kv_tokens)
        spare = int((self.usable - weight_bytes) * self.pool_share)
        return max(
            1,
            min(
                pages_for(max(8 * backend_config.context, _DEFAULT_POOL_TOKENS)),
                spare // page_bytes,
            ),
        )

    def check_fit(self, weight_bytes: int, pool_bytes: int) -> None:
        if weight_bytes + pool_bytes > self.usable:
            raise SettingsError(
                f"The weights need {weight_bytes // 10**6} MB and the K/V pool "
                f"{pool_bytes // 10**6} MB, but {self.owner.format(self.usable // 10**6)}. "
                "Choose a smaller model, dtype or kv_tokens."
            )


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
