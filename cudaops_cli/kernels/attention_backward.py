"""Plans for attention's gradients: the forward pass if o and lse are missing, then the backward."""

from collections.abc import Iterator
from dataclasses import replace

from cudaops_cli import kernels
from cudaops_cli.gpu.plan import Plan, Traits
from cudaops_cli.kernels import attention_backward_hopper, attention_backward_portable
from cudaops_cli.ops.problems import ITEM_BYTES, Attention, AttentionBackward


def plans(problem: AttentionBackward, traits: Traits) -> Iterator[Plan]:
    """Every plan that applies, the fastest first."""
    for family in (attention_backward_hopper, attention_backward_portable):
        for plan in family.plans(problem.forward, traits):
            yield plan if problem.saved else _after_forward(plan, problem.forward, traits)


def _after_forward(plan: Plan, problem: Attention, traits: Traits) -> Plan:
    """The plan behind a forward pass of its own family, which leaves o and lse in scratch."""
    forward = kernels.choose(replace(problem, with_lse=True), traits, plan.family)
    rows = problem.batch * problem.heads * problem.queries
    saved = {"o": rows * problem.value_depth * ITEM_BYTES[problem.dtype], "lse": rows * 4}
    # The passes run one after the other, so a buffer that both name can serve both.
    scratch = {**forward.scratch, **saved}
    scratch |= {name: max(size, scratch.get(name, 0)) for name, size in plan.scratch.items()}
    return replace(plan, launches=forward.launches + plan.launches, scratch=scratch)
