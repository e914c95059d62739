"""Orders the basic blocks so that diverged threads reconverge."""

from collections.abc import Sequence


def convergent_order(successors: Sequence[Sequence[int]]) -> list[int]:
    """Returns the blocks reachable from block 0, each after its predecessors, with each loop's blocks adjacent.

    Running the earliest block that has threads then holds every thread at a join, or at a loop's exit,
    until the rest have caught up. The order of the PTX text does not do that: compilers move rare paths to the end.
    """
    order = _reverse_postorder(successors)
    rank = {block: position for position, block in enumerate(order)}
    predecessors: dict[int, list[int]] = {block: [] for block in order}
    for block in order:
        for successor in successors[block]:
            predecessors[successor].append(block)

    # each block's enclosing loop headers, outermost first
    headers: dict[int, list[int]] = {block: [] for block in order}
    for header in order:
        body: set[int] = set()
        pending = [header]
        while pending:
            for block in predecessors[pending.pop()]:
                if rank[block] >= rank[header] and block not in body:
                    body.add(block)
                    pending.append(block)
        for block in body:
            headers[block].append(rank[header])
    return sorted(order, key=lambda block: (*headers[block], rank[block]))


def _reverse_postorder(successors: Sequence[Sequence[int]]) -> list[int]:
    finished, seen, path = [], {0}, [0]
    while path:
        unseen = [block for block in successors[path[-1]] if block not in seen]
        if unseen:
            seen.add(unseen[0])
            path.append(unseen[0])
        else:
            finished.append(path.pop())
    return finished[::-1]
