"""Keeping an error without keeping the variables of the code that raised it."""

import gc
from traceback import walk_tb
from types import FrameType


def clear_locals(error: BaseException) -> None:
    """Free the variables of the finished frames of an error, its causes and its members. It prints as before.

    `traceback.clear_frames` would also close a suspended coroutine, such as a task that caught the error and lives on.
    CPython hands a frame to the garbage collector only when its code has finished, which tells the two apart.
    """
    errors: list[BaseException | None] = [error]
    seen: set[int] = set()
    while errors:
        if (each := errors.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        errors += each.__cause__, each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ())
        frame: FrameType | None
        for frame, _ in walk_tb(each.__traceback__):
            while frame is not None and id(frame) not in seen and gc.is_tracked(frame):
                seen.add(id(frame))
                frame.clear()
                frame = frame.f_back
