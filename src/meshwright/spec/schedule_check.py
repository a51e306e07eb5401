"""The proof that a pipeline table finishes and computes every pass once, from the right input."""

from itertools import product

from meshwright.spec.schedule import Action, Pass, Phase, ScheduleError, Table


def validate_table(table: Table, stages: int, micro_batches: int, forward_only: bool = False) -> None:
    """Play the table under the strictest transport: a send and its receive both block until they meet.

    Each rank's next action is fixed and only ever waits for one named peer, so the outcome does not depend on timing,
    and one play proves them all. A transport that buffers or overlaps only waits less.
    """
    ranks = len(table)
    cursors = [0] * ranks
    results: list[set[Pass]] = [set() for _ in table]
    computed: set[Pass] = set()

    def next_action(rank: int) -> Action | None:
        return table[rank][cursors[rank]] if cursors[rank] < len(table[rank]) else None

    def consume(rank: int, result: Pass, purpose: str) -> None:
        if result not in results[rank]:
            raise ScheduleError(f"Rank {rank} does not hold the result of the {result}, which it needs {purpose}.")
        results[rank].remove(result)

    runnable = list(range(ranks))
    while runnable:
        rank = runnable.pop()
        while action := next_action(rank):
            kind, subject, peer = action
            if (kind == "compute") != (peer is None) or peer == rank or not 0 <= (peer or 0) < ranks:
                raise ScheduleError(f"Rank {rank} cannot {kind} the {subject} with peer={peer}.")
            if peer is None:
                if subject in computed or subject.stage % ranks != rank:
                    raise ScheduleError(f"Rank {rank} computes the {subject}, which is done or is not its own.")
                source = subject.source(stages)
                if subject.phase == Phase.WEIGHTS:
                    # It needs what the backward pass kept, and not what that sent on.
                    if source not in computed:
                        raise ScheduleError(f"Rank {rank} computes the {subject} before the {source}.")
                elif source:
                    consume(rank, source, f"for the {subject}")
                computed.add(subject)
                results[rank].add(subject)
            elif next_action(peer) == Action("receive" if kind == "send" else "send", subject, rank):
                sender, receiver = (rank, peer) if kind == "send" else (peer, rank)
                consume(sender, subject, "to send")
                results[receiver].add(subject)
                cursors[peer] += 1
                runnable.append(peer)
            else:
                break
            cursors[rank] += 1

    stuck = [f"rank {r} waits to {a.kind} the {a.subject}" for r in range(ranks) if (a := next_action(r))]
    if stuck:
        raise ScheduleError(f"Deadlock: {'; '.join(stuck)}.")
    splits = any(subject.phase == Phase.WEIGHTS for subject in computed)
    phases = list(Phase)[: 1 if forward_only else 2 + splits]
    expected = {Pass(*key) for key in product(range(stages), range(micro_batches), phases)}
    if computed != expected:
        raise ScheduleError(f"The table and the step disagree about the {min(computed ^ expected)}.")
