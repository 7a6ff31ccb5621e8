"""How Hopper's persistent blocks share attention's work. No way of sharing may change a bit."""

import numpy as np
import pytest

from cudaops_cli import kernels
from cudaops_cli.kernels.attention.hopper import forward
from cudaops_cli.kernels.attention.hopper.forward_configs import configs
from cudaops_cli.kernels.attention.hopper.forward_schedule import LastWave, Schedule
from tests.kernels import harness
from tests.kernels.attention_cases import as_views, with_mask

pytestmark = pytest.mark.hopper


def case(shape, dtype="float32", **options):
    return harness.case("flash-attn", shape, dtype, wanted=("o", "lse"), **options)


def schedules(problem, traits):
    return [Schedule.of(problem, config, traits) for config in configs(problem)]


def chosen(shape, dtype="float32", **options):
    problem = harness.call_of("flash-attn", shape, dtype, **options).problem
    return min(schedules(problem, harness.H100), key=lambda schedule: schedule.time)


def with_late_heads(schedule, count):
    return schedule._replace(tiling=schedule.tiling._replace(late_heads=count))


def outcome(gpu, case, schedule):
    outputs, ran = harness.run(gpu, case, forward.plan(schedule, gpu.traits))
    return ran, [x.tobytes() for x in outputs.values()]


def who_ran_with_late_heads(gpu, case, count):
    """Assert that splitting so many heads late changes nothing, in each kernel that can."""
    able = [x for x in schedules(case.call.problem, gpu.traits) if x.config.presplit]
    early = [outcome(gpu, case, with_late_heads(x, 0)) for x in able]
    assert [outcome(gpu, case, with_late_heads(x, count)) for x in able] == early
    return {ran for ran, _ in early}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("B=5,Nq=70,Nk=270,d=28,dv=12", {}),
        ("B=2,H=4,Hkv=2,Nq=70,Nk=256,d=64", {"causal": True}),
        ("B=4,Nq=20,Nk=131,d=100,dv=128", {}),
    ],
)
def test_late_heads(gpu, shape, options):
    assert who_ran_with_late_heads(gpu, case(shape, **options), 3) == {"hopper"}


def test_late_heads_of_masked_views(gpu):
    views = with_mask(as_views(case("B=2,H=2,N=150,d=40"), 4), (2, 1, 150, 150), "bool")
    assert who_ran_with_late_heads(gpu, views, 3) == {"hopper"}


@pytest.mark.parametrize("factor", [1e-9, np.inf, np.nan])
def test_a_late_head_that_the_split_cannot_hold(gpu, factor):
    spoiled = case("B=3,Nq=20,Nk=140,d=32")
    spoiled.inputs["v"][2, :, 21] *= factor
    assert who_ran_with_late_heads(gpu, spoiled, 2) == {"hopper+portable"}


@pytest.mark.gpu_only
@pytest.mark.parametrize("head_dim", [32, 64, 128])
def test_producers_wait_for_late_heads(gpu, head_dim):
    """With few queries the consumers outrun the spare warps."""
    many = case(f"B=400,Nq=40,Nk=500,d={head_dim}")
    assert who_ran_with_late_heads(gpu, many, 399) == {"hopper"}


@pytest.mark.parametrize(
    ("shape", "options", "least", "most"),
    [
        ("300,2048,32", {}, 250, 290),
        ("10,2048,64", {}, 0, 0),  # One wave needs them all.
        ("400,512,128", {}, 100, 250),  # The spare warps could not keep ahead.
        ("100,2048,256", {}, 0, 0),
        ("B=100,H=1,N=2048,d=64", {"extras": ["kv-lengths"]}, 0, 0),
    ],
)
def test_how_many_heads_are_late(shape, options, least, most):
    assert least <= chosen(shape, **options).tiling.late_heads <= most


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [100, 250])
def test_a_shared_last_wave(gpu, dtype, queries):
    uneven = case(f"B=7,Nq={queries},Nk=140,d=40", dtype)
    cards = [gpu.traits._replace(multiprocessors=count) for count in range(3, 14)]
    every = [x for card in cards for x in schedules(uneven.call.problem, card)]
    shared = {(x.config, x.last_wave.blocks): x for x in every if x.last_wave.tiles}
    assert {config for config, _ in shared} == set(configs(uneven.call.problem))
    for schedule in shared.values():
        whole = schedule._replace(last_wave=LastWave(0, 1))
        assert outcome(gpu, uneven, schedule) == outcome(gpu, uneven, whole)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"extras": ["bool-mask"]}])
@pytest.mark.parametrize("queries", [100, 150])
def test_a_shared_last_wave_of_short_heads(gpu, queries, options):
    short = harness.case("flash-attn", f"B=5,H=1,Nq={queries},Nk=90,d=24", **options)
    cards = (gpu.traits._replace(multiprocessors=count) for count in (4, 10))
    shared, whole = (next(forward.plans(short.call.problem, card)) for card in cards)
    assert "short" in shared.variant
    assert shared.launches[-2].grid > whole.launches[-2].grid
    first, second = (harness.run(gpu, short, plan) for plan in (shared, whole))
    assert first.ran == second.ran == "hopper"
    assert first.outputs["o"].tobytes() == second.outputs["o"].tobytes()


@pytest.mark.parametrize(
    ("op", "shape"), [("flash-attn", "100,2048,64"), ("flash-attn-bwd", "500,2048,32")]
)
def test_every_block_gets_its_share_of_the_light_tiles(op, shape):
    """Here a head has 11 work tiles of three slabs, and the card 132 multiprocessors."""
    launches = kernels.choose(harness.call_of(op, shape).problem, harness.H100).launches
    tall = [x for x in launches if ("CONSUMERS", 3) in x.kernel.defines]
    assert {x.grid for x in tall} == {(131,)}


@pytest.mark.parametrize(("heads", "blocks"), [(130, 131), (132, 132)])
def test_evening_out_never_costs_more_than_it_gains(heads, blocks):
    """With a block less, 132 heads of two work tiles would take a third wave."""
    problem = harness.call_of("flash-attn-bwd", f"{heads},160,128", "bfloat16").problem
    launches = kernels.choose(problem, harness.H100).launches
    assert {x.grid for x in launches if "two_pass" in x.kernel.source} == {(blocks,)}
