"""A run as text."""

from collections.abc import Iterator

from cudaops_cli.bench.results import Change, Row, Run, Table

_LABEL_WIDTH = 22


def duration(seconds: float) -> str:
    """A time in the unit that suits it."""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.3f} ms" if seconds < 0.1 else f"{seconds:.3f} s"


def heading(run: Run) -> str:
    """The machine and the method."""
    copy = f"; a copy moves {run.copy_bandwidth / 1e9:.0f} GB/s" if run.copy_bandwidth else ""
    return f"{run.device}: {run.method}{copy}"


def title(table: Table) -> str:
    """What stands above a table's rows."""
    columns = (
        f"{'case':{_LABEL_WIDTH}} {'type':8} {'time':>10} {'TFLOP/s':>7} {'GB/s':>6} {'copy':>4} "
        f"{'error':>7}  peer: time, error, our speedup  [kernel]"
    )
    return f"\n{table.name} ({table.op})\n{columns}"


def line(row: Row, run: Run) -> str:
    """One row."""
    seconds = row.ours.seconds
    rate = f"{row.operations / seconds / 1e12:.4g}" if row.operations > 1e9 * seconds else "-"
    share = f"{row.traffic / seconds / run.copy_bandwidth:.0%}" if run.copy_bandwidth else "-"
    peers = "".join(
        f"  {name}: {duration(peer.seconds):>10} {peer.error:7.1e} {peer.seconds / seconds:5.2f}x"
        for name, peer in row.peers.items()
    )
    kernel = f"{row.kernel} {row.variant}".strip()
    label = f"{row.label} x{row.weight}" if row.weight > 1 else row.label
    return (
        f"{label:{_LABEL_WIDTH}} {row.dtype:8} {duration(seconds):>10} {rate:>7} "
        f"{row.traffic / seconds / 1e9:6.4g} {share:>4} {row.ours.error:7.1e}{peers}  [{kernel}]"
        + ("" if row.right else "  WRONG")
    )


def summary(table: Table, run: Run) -> Iterator[str]:
    """The table's figure, against each peer."""
    if wrong := sum(not row.right for row in table.rows):
        yield f"{wrong} of {len(table.rows)} results are WRONG"
    figures = table.summary(run.copy_bandwidth)
    if not figures:
        return
    ours, peers = figures["ours"], figures["peers"]
    best = "with the best variants, " if run.sweep else ""
    if table.figure == "bandwidth" and run.copy_bandwidth:
        others = "".join(f"; {name} {x['share_of_copy']:.1%}" for name, x in peers.items())
        yield f"{best}geometric mean: {ours['share_of_copy']:.1%} of a copy's bandwidth{others}"
    elif table.figure == "total" or not peers:
        others = "".join(
            f"; {name} {duration(x['total_seconds'])}, our speedup {x['total_speedup']:.2f}x"
            for name, x in peers.items()
        )
        yield f"{best}total, weighted by count: {duration(ours['total_seconds'])}{others}"
    else:
        for name, x in peers.items():
            yield (
                f"{best}geometric mean: {x['speedup']:.2f}x {name}; least {x['least_speedup']:.2f}x"
            )


def whole(run: Run) -> Iterator[str]:
    """A finished run."""
    yield heading(run)
    for table in run.tables:
        yield title(table)
        yield from (line(row, run) for row in table.rows)
        yield from summary(table, run)


def comparison(changes: list[Change]) -> Iterator[str]:
    """The cases that slowed down, and a count."""
    slower = [change for change in changes if change.slower]
    yield f"\n{len(slower)} of {len(changes)} cases are slower than the baseline"
    for table, row, before in slower:
        yield (
            f"{table.name} {row.label} {row.dtype}: {duration(before.seconds)} -> "
            f"{duration(row.ours.seconds)} ({row.ours.seconds / before.seconds - 1:+.1%})"
        )
