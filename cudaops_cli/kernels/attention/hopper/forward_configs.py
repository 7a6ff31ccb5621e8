"""The tiles with which forward.cu can be built, and which of them suit a problem."""

from typing import NamedTuple

from cudaops_cli.kernels.attention import params
from cudaops_cli.kernels.attention.params import Dims
from cudaops_cli.ops.problems import Attention


class Config(NamedTuple):
    """The choices that forward.cu leaves to the plan, and their cost."""

    keys: int
    consumers: int
    query_in_registers: bool
    presplit: bool
    tile_time: float = 0  # Microseconds that a block takes for a tile of keys, fitted on an H200.
    work_time: float = 0  # Microseconds to begin and end a work tile.
    ahead_loads: int = 4  # The registers that are left for split_ahead.cuh hold so many.


# By the size of an element and the stored channels of K.
_CONFIGS = {
    (4, 32): (
        Config(128, 2, True, False, 1.75, 1.3),
        Config(128, 3, False, False, 2.41, 0.9),
        Config(128, 3, True, True, 2.07, 0.8),
        Config(64, 4, False, False, 1.65, 2.0),
        Config(128, 4, False, True, 2.63, 2.3),
    ),
    (4, 64): (
        Config(128, 2, True, False, 3.0, 1.5),
        Config(128, 2, True, True, 2.34, 1.0),
        Config(128, 3, False, True, 3.08, 2.0),
        Config(64, 3, False, False, 2.25, 2.0),
    ),
    (4, 128): (Config(64, 2, False, False, 3.2, 3.0), Config(64, 2, True, True, 2.05, 2.6, 2)),
    (4, 192): (Config(32, 2, False, True, ahead_loads=0),),
    (4, 256): (Config(32, 2, False, True, ahead_loads=0),),
    (2, 32): (Config(128, 3, False, False, 1.17, 1.4),),
    (2, 64): (
        Config(128, 2, True, False, 1.07, 1.5),
        Config(128, 3, False, False, 1.37, 2.2),
        Config(64, 4, False, False, 0.92, 2.5),
    ),
    (2, 128): (Config(128, 2, True, False, 1.45, 2.0),),
    (2, 192): (Config(128, 2, False, False),),
    (2, 256): (Config(64, 2, False, False, 1.33, 3.0),),
}
# A mask, lengths or dropout need registers of their own, and a tile of a bias needs many.
_ROOMY_CONFIGS = {
    (4, 32): (Config(128, 2, True, False, 1.75, 1.3), Config(128, 2, True, True, 1.5, 1.2)),
    (4, 64): (Config(64, 2, True, False, 1.6, 1.5), Config(128, 2, True, True, 2.3, 1.3)),
    (4, 128): (Config(64, 2, False, True, 2.3, 2.6), Config(32, 2, False, False, 1.8, 3.0)),
    (2, 32): (Config(128, 2, True, False),),
    (2, 64): (Config(128, 2, True, False),),
    (2, 128): (Config(128, 2, False, False),),
    (2, 192): (Config(64, 2, False, False),),
}


def configs(problem: Attention) -> tuple[Config, ...]:
    """Those for a problem that suits the tensor cores."""
    stored = Dims.of(problem).stored
    key = stored.item_bytes, stored.head
    if not (problem.mask or problem.ragged or problem.dropout):
        return _CONFIGS[key]
    roomy = _ROOMY_CONFIGS.get(key, _CONFIGS[key])
    wide_bias = params.bias_type(problem) == "float32" and problem.dtype != "float32"
    if wide_bias or (problem.mask and problem.ragged and problem.dropout):
        return tuple(map(_narrowed, roomy))
    return roomy


def _narrowed(config: Config) -> Config:
    """The config with at most 64 keys in a tile, where 128 would spill registers."""
    keys = min(config.keys, 64)
    return config._replace(keys=keys, tile_time=config.tile_time * keys / config.keys)
