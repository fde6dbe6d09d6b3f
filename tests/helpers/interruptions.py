"""Fault injection: make one call of a function raise an exception."""

import itertools


def raise_on_call(monkeypatch, target, attribute_name, call_number, error=KeyboardInterrupt):
    """Patch a function of `target` to raise `error` on call `call_number`, counted from 1, and on no other."""
    original_function = getattr(target, attribute_name)
    call_counter = itertools.count(1)

    def call_or_raise(*args, **kwargs):
        if next(call_counter) == call_number:
            raise error
        return original_function(*args, **kwargs)

    monkeypatch.setattr(target, attribute_name, call_or_raise)
