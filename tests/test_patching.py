import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from oomguard._patching import intercepted


class Parent:
    def greet(self):
        return "hello"


class Child(Parent):
    pass


def shout(original, *arguments):
    return original(*arguments).upper()


@pytest.mark.parametrize("owner", [Parent, Child, Child()], ids=["class", "subclass", "instance"])
def test_what_was_there_comes_back_after_an_error(owner):
    instance = owner() if isinstance(owner, type) else owner
    before = dict(vars(owner))
    with pytest.raises(KeyError, match="HELLO"), intercepted(owner, "greet", shout):
        raise KeyError(instance.greet())

    assert dict(vars(owner)) == before


def test_other_threads_and_later_calls_get_the_original():
    with intercepted(Parent, "greet", shout), ThreadPoolExecutor() as threads:
        kept = Parent().greet
        assert (kept(), threads.submit(kept).result()) == ("HELLO", "hello")

    assert kept() == "hello"


def test_threads_that_overlap_keep_their_own_handlers_and_leave_no_patch():
    before, both_in, first_out = dict(vars(Parent)), threading.Barrier(2), threading.Event()

    def first():
        with intercepted(Parent, "greet", shout):
            both_in.wait()
            greeting = Parent().greet()
        first_out.set()
        return greeting

    with ThreadPoolExecutor() as threads:
        shouted = threads.submit(first)
        while vars(Parent) == before:
            time.sleep(0.001)
        with intercepted(Parent, "greet", lambda original, it: original(it) + "?"):
            both_in.wait()
            first_out.wait()
            asked = Parent().greet()

    assert (shouted.result(), asked) == ("HELLO", "hello?")
    assert vars(Parent) == before
