"""Recursion without Python's stack, for recipes that are thousands of steps deep."""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

Task = Generator[Any, Any, T]
"""A generator that yields the tasks it would call, and is sent their results."""


def run_task(task: Task[T]) -> T:
    stack: list[Task[Any]] = [task]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result  # type: ignore[no-any-return]
