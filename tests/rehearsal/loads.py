"""Puts traffic through an engine, and scores it. A higher score is better."""

from collections import deque
from statistics import mean

from tests.rehearsal import traffic

AZURE_REQUESTS, AZURE_UTILISATION = 150, 0.6
SHIFT_STEPS = (
    400  # Without speculation, each phase of the shifting load lasts this many of one stream's steps.
)


class Streams:
    """Clients that each send a new request when their last has ended."""

    def __init__(self, engine, jobs):
        self._engine, self._jobs, self._running = engine, jobs, 0

    def run(self, streams, tokens):
        """Returns the tokens made, and the seconds that this took on each clock.

        If more streams are running, those first end in their own time, and `tokens` come after that.
        """
        began, made, at_this_load = [clock.now for clock in self._engine.clocks], 0, 0
        while at_this_load < tokens:
            for _ in range(streams - self._running):
                self._engine.add(next(self._jobs))
                self._running += 1
            for output in self._engine.step():
                made += len(output.new_token_ids)
                at_this_load += len(output.new_token_ids) * (self._running <= streams)
                self._running -= output.finished
        return made, [clock.now - start for clock, start in zip(self._engine.clocks, began, strict=True)]


def steady(engine, streams, is_mixed):
    """Tokens a second on each clock, after a fifth more of them to reach the load."""
    clients, tokens = Streams(engine, traffic.endless(streams, is_mixed)), traffic.steady_tokens(streams)
    clients.run(streams, tokens // 5)
    made, seconds = clients.run(streams, tokens)
    engine.abort_all()
    return [made / each for each in seconds]


def shifting(engine):
    """Tokens a second on each clock."""
    clients, machine = Streams(engine, traffic.endless(1, is_mixed=True)), engine.machine
    phases = [
        clients.run(streams, SHIFT_STEPS * streams * machine.target_s(1) / machine.target_s(streams))
        for streams in traffic.SHIFTING_STREAMS
    ]
    engine.abort_all()
    made, seconds = zip(*phases, strict=True)
    return [sum(made) / sum(each) for each in zip(*seconds, strict=True)]


def azure(engine):
    """One over the mean time of a request, on the first clock, since arrivals fix the throughput."""
    request_s = engine.machine.token_s * (mean(traffic.AZURE_PROMPTS) + mean(traffic.AZURE_ANSWERS))
    context, began = engine.config.model_config.max_model_len, engine.now
    jobs = traffic.azure(AZURE_REQUESTS, AZURE_UTILISATION / request_s, context)
    due, arrived, seconds = deque((began + at_s, job) for at_s, job in jobs), {}, []
    while due or engine.is_busy:
        if not engine.is_busy:
            engine.clocks[0].now = max(engine.now, due[0][0])
        while due and due[0][0] <= engine.now:
            at_s, job = due.popleft()
            arrived[engine.add(job)] = at_s
        seconds += [engine.now - arrived[each.request_id] for each in engine.step() if each.finished]
    return [1 / mean(seconds)]
