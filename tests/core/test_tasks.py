"""What is read of Trio's task tree, some of which is private."""

import trio
from trio.testing import wait_all_tasks_blocked

from m4trix_trio.core.tasks import is_held_up, start_order


async def test_tasks_are_ordered_by_when_they_were_started():
    async with trio.open_nursery() as nursery:
        for n in range(20):
            nursery.start_soon(trio.sleep, 0, name=str(n))
        assert [each.name for each in sorted(nursery.child_tasks, key=start_order)] == list(map(str, range(20)))


async def test_the_tasks_of_two_parents_are_ordered_by_their_parents():
    async def parent(name):
        async with trio.open_nursery() as inner:
            for n in range(2):
                inner.start_soon(trio.sleep_forever, name=f"{name}{n}")

    for _ in range(20):  # either parent may run first
        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(parent, name)
            await wait_all_tasks_blocked()
            tasks = [task for each in nursery.child_tasks for task in each.child_nurseries[0].child_tasks]
            assert [each.name for each in sorted(tasks, key=start_order)] == ["a0", "a1", "b0", "b1"]
            nursery.cancel_scope.cancel()


async def test_a_task_is_held_up_only_once_it_has_nothing_left_but_to_wait_for_children_that_are():
    go_on, waiting = trio.Event(), {}

    async def child():
        waiting[trio.lowlevel.current_task()] = 0
        await trio.sleep_forever()

    async def parent():
        async with trio.open_nursery() as inner:
            inner.start_soon(child)
            await go_on.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(parent)
        (task,) = nursery.child_tasks
        await wait_all_tasks_blocked()
        assert not is_held_up(task, waiting.get)
        go_on.set()
        await wait_all_tasks_blocked()
        assert (is_held_up(task, waiting.get), is_held_up(task, {}.get)) == (True, False)
        nursery.cancel_scope.cancel()
