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
