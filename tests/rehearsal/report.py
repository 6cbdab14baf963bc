"""The goals of a rehearsal, and its table."""

from itertools import groupby

MOST_GRAPHS = 3  # Over stock vLLM's.
STEADY, SHIFTING, SHIFTING_OVER_TABLE = 0.98, 1.1, 1.02


def figures(score):
    """Each heading with its ratio and its goal. The Azure trace's load moves little, so it is steady."""
    is_shifting = score.load == "shifting"
    yield score.load, score.over_best, SHIFTING if is_shifting else STEADY
    if score.over_table is not None:
        yield "table", score.over_table, SHIFTING_OVER_TABLE if is_shifting else STEADY


def misses(result):
    found = [
        f"{score.load} at {score.host_s:g} s: {heading} is {ratio:.3f}"
        for score in result.scores
        for heading, ratio, goal in figures(score)
        if ratio < goal
    ]
    if result.graphs > MOST_GRAPHS * result.stock_graphs:
        found.append(f"{result.graphs} graphs")
    if result.missed_batches:
        found.append(f"{result.missed_batches} batches miss their graph")
    if result.misread_rows:
        found.append(f"{result.misread_rows} rows attend to rejected tokens")
    return found


def describe(result):
    """A star marks a miss."""
    lines = [
        f"{result.recipe}: {result.graphs} graphs, {result.graphs / result.stock_graphs:.1f} times stock's; "
        f"{result.missed_batches} equal-length batches miss a graph that stock has; "
        f"{result.misread_rows} rows misread"
    ]
    for place, (host_s, row) in enumerate(groupby(result.scores, lambda score: score.host_s)):
        scores = list(row)
        cells = [figure for score in scores for figure in figures(score)]
        if not place:
            lines.append(f"{'host':>7}{''.join(f'{heading:>9} ' for heading, _, _ in cells)}  in full graphs")
        ratios = "".join(f"{ratio:9.3f}{'*' if ratio < goal else ' '}" for _, ratio, goal in cells)
        shares = [score.full_share for score in scores]
        lines.append(f"{host_s * 1000:4.0f} ms{ratios}  {min(shares):.0%} to {max(shares):.0%}")
    return "\n".join(lines)
