"""Looking at Trio's task tree. `tests/core/test_tasks.py` fails if the two private attributes that it reads move."""

from collections.abc import Callable

from trio.lowlevel import ParkingLot, Task


def start_order(task: Task) -> list[int]:
    """A key that sorts tasks by when they were started, or else their ancestors were, whichever parent ran first."""
    return [each._counter for each in reversed(lineage(task))]


def lineage(task: Task) -> list[Task]:
    """The task, its parent, and so on."""
    tasks = [task]
    while (nursery := tasks[-1].parent_nursery) is not None:
        tasks.append(nursery.parent_task)
    return tasks


def waits_for_a_lock(task: Task, waits: Callable[[Task], int | None]) -> bool:
    """Whether it or a task that it has started, outside any known wait, is in line for a lock, semaphore or limiter."""
    pending = [task]
    while pending:
        if (depth := waits(each := pending.pop())) is None and isinstance(each.custom_sleep_data, ParkingLot):
            return True
        pending += [child for nursery in each.child_nurseries[:depth] for child in nursery.child_tasks]
    return False


def is_held_up(task: Task, waits: Callable[[Task], int | None]) -> bool:
    """Whether a task and all that it has started are in known waits, or only waiting for each other to exit.

    For a task in a known wait, `waits` gives how many nurseries it had open before. Any others belong to the wait.
    """
    pending = [task]
    while pending:
        nurseries = (each := pending.pop()).child_nurseries
        if (depth := waits(each)) is not None:
            nurseries = nurseries[:depth]
        elif not nurseries or not nurseries[-1]._parent_waiting_in_aexit or not nurseries[-1].child_tasks:
            return False
        pending += [child for nursery in nurseries for child in nursery.child_tasks]
    return True
