"""Cut work short at each change that it makes to a store, as a kill would."""

import itertools
import threading
from contextlib import contextmanager, suppress

import pytest


class Killed(BaseException):
    pass


@contextmanager
def killed_at(store, number):
    """The store takes this many changes and no more, so no cleanup reaches it. The list given gets those refused."""
    kind, count, refused, thread = type(store.backend), itertools.count(), [], threading.local()

    def guarded(method):
        def change(backend, key, *arguments, **options):
            if getattr(thread, "is_inside", False):  # A folder's write deletes its own staged file.
                return method(backend, key, *arguments, **options)
            if next(count) >= number:
                refused.append(key)
                raise Killed
            thread.is_inside = True
            try:
                return method(backend, key, *arguments, **options)
            finally:
                thread.is_inside = False

        return change

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in "write", "put", "delete":
            patch.setattr(kind, name, guarded(getattr(kind, name)))
        yield refused
