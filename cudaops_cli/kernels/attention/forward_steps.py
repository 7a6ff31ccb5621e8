"""What stands around the forward kernel of either tensor-core family."""

from dataclasses import replace
from typing import NamedTuple

from cudaops_cli.kernels.attention import masks, params
from cudaops_cli.kernels.attention.params import SLAB, Dims, Side
from cudaops_cli.kernels.attention.portable import forward as portable
from cudaops_cli.kernels.attention.steps import Steps
from cudaops_cli.kernels.divisor import divisor_of
from cudaops_cli.ops.problems import Attention, Strides
from cudaops_cli.plan import C_TYPES, Kernel, Launch, Plan, Pointer, Struct, Traits, ceil_div

METADATA_BYTES = 16

_COMBINING_THREADS = 128
_SPLITTING_THREADS = 256
_LEAST_PART = 512  # Keys.


class Tiling(NamedTuple):
    """A problem cut into work tiles: for each head, blocks of queries times parts of the keys."""

    problem: Attention
    dims: Dims
    rows: int
    keys: int
    parts: int
    presplit: bool
    late_heads: int = 0  # The pre-pass leaves the last so many key heads to the kernel.

    @classmethod
    def cut(cls, problem: Attention, rows: int, keys: int, presplit: bool, blocks: int) -> "Tiling":
        """Split-KV is used only where the queries alone would not make so many blocks."""
        seen = min(problem.keys, problem.queries + problem.window_right + problem.window_left)
        room = blocks // (problem.batch * problem.heads * ceil_div(problem.queries, rows))
        parts = max(min(room, seen // _LEAST_PART), 1)
        return cls(problem, Dims.of(problem), rows, keys, parts, presplit)

    @property
    def work_tiles(self) -> int:
        """How many work tiles there are."""
        problem = self.problem
        return problem.batch * problem.heads * ceil_div(problem.queries, self.rows) * self.parts

    def fields(self, run: int = 1) -> Struct:
        """The parameters that the kernels of both families have."""
        problem, partial = self.problem, self.parts > 1
        return {
            "shape": params.shape(problem, mask=masks.BY_QUERY),
            "scheduler": params.scheduler(Side.of(problem, keys=False), self.rows, self.parts, run),
            "metadata": Pointer("metadata" if self.presplit else None),
            "results": {
                "lse": Pointer("lse" if problem.with_lse else None),
                "fallback": Pointer("part_fallback" if partial else "fallback"),
                "part_o": Pointer("part_o" if partial else None),
                "part_rows": Pointer("part_rows" if partial else None),
            },
        }

    def plan(self, family: str, variant: str, launch: Launch, traits: Traits) -> Plan:
        """The launch after its pre-passes, and before the combine and the fallback."""
        problem, steps = self.problem, Steps()
        slabs = problem.batch * problem.heads * ceil_div(problem.queries, SLAB)
        masks.pack(steps, problem, masks.BY_QUERY)
        if self.presplit:
            self._split_kv(steps)
        steps.add(launch, fallback=4 * slabs)
        if self.parts > 1:
            self._combine(steps, slabs)
        steps.add(portable.fallback(problem, traits))
        return steps.plan(family, variant, "fallback")

    def split_job(self) -> Struct:
        """A `struct SplitJob`. It has no buffers unless K and V are split beforehand."""
        problem, tensors = self.problem, params.tensors(self.problem)
        early = problem.batch * problem.kv_heads - self.late_heads

        def buffer(name: str) -> Pointer:
            return Pointer(name if self.presplit else None)

        return {
            "tiles": divisor_of(ceil_div(problem.keys, self.keys) if self.presplit else 1),
            **{name: tensors[name] if self.presplit else params.tensor(None) for name in "kv"},
            **{name: buffer(name) for name in ("split_k", "split_v", "metadata")},
            "early_heads": early if self.presplit else 0,
            "late_heads": self.late_heads,
            "counters": buffer("split_counters"),
        }

    def _split_kv(self, steps: Steps) -> None:
        problem, stored = self.problem, self.dims.stored
        side = Side.of(problem, keys=True)
        kernel = Kernel.of(
            "attention/split_kv.cu",
            "attention_split_kv",
            KEYS=self.keys,
            HEAD_DIM=stored.head,
            VALUE_DIM=stored.value,
        )
        fields: Struct = {"shape": params.shape(problem), "job": self.split_job()}
        tasks = 2 * (side.all_heads - self.late_heads) * ceil_div(problem.keys, self.keys)
        steps.add(
            Launch(kernel, (tasks,), _SPLITTING_THREADS, fields),
            split_k=4 * side.scratch_rows * stored.head,
            split_v=4 * side.scratch_rows * stored.value,
            metadata=2 * side.scratch_rows // self.keys * METADATA_BYTES,
            split_counters=4 * (self.late_heads + 1),
        )

    def _combine(self, steps: Steps, slabs: int) -> None:
        problem = self.problem
        rows = problem.batch * problem.heads * problem.queries
        kernel = Kernel.of(
            "attention/combine.cu",
            "attention_combine",
            ELEMENT=C_TYPES[problem.dtype],
            BIASED=params.bias_type(problem) is not None,
        )
        fields: Struct = {
            "shape": params.shape(problem),
            "parts": self.parts,
            **{name: Pointer(name) for name in ("part_o", "part_rows", "part_fallback")},
            "o": params.tensor("o", problem.o_strides),
            "lse": Pointer("lse" if problem.with_lse else None),
            "fallback": Pointer("fallback"),
        }
        blocks = ceil_div(rows * problem.value_dim // 4, _COMBINING_THREADS)
        steps.add(
            Launch(kernel, (blocks,), _COMBINING_THREADS, fields),
            part_o=4 * self.parts * rows * problem.value_dim,
            part_rows=8 * self.parts * rows,
            part_fallback=4 * self.parts * slabs,
        )


def suits(problem: Attention) -> bool:
    """Whether the tensor cores take the forward pass, which finds maxima before it scales."""
    return problem.scale > 0 and params.suits_tensor_cores(problem)


def fold_groups(problem: Attention) -> Attention:
    """Treat the query heads of one key head as one long head, so that they share its tiles."""
    group = problem.heads // problem.kv_heads
    if group == 1 or problem.banded or problem.dropout or problem.packed:
        return problem

    def folded(batch: int, head: int, row: int) -> Strides | None:
        if problem.queries == 1:
            return Strides(batch, group * head, head)
        return Strides(batch, group * head, row) if head == problem.queries * row else None

    q, o, mask = folded(*problem.q_strides), folded(*problem.o_strides), problem.mask
    if mask and (of_mask := folded(*mask.strides[:3])):
        mask = mask._replace(strides=(*of_mask, mask.strides[3]))
    elif mask:
        return problem
    if q is None or o is None:
        return problem
    queries = group * problem.queries
    longer = replace(
        problem,
        heads=problem.kv_heads,
        queries=queries,
        window_left=queries,
        bottom_right=False,
        mask=mask,
        q_strides=q,
        o_strides=o,
    )
    return longer if suits(longer) else problem
