"""Patches that coexist with those of other libraries."""

from types import SimpleNamespace
from unittest import mock

import pytest

from dspy_l2i.runtime.patching import PatchSet


@pytest.fixture
def owner():
    return SimpleNamespace(function=lambda: ["original"])


@pytest.fixture
def patches(owner):
    return PatchSet(lambda: [(owner, "function", lambda original: ["ours", *original()])])


def make_foreign_patch(owner):
    original = owner.function
    return mock.patch.object(owner, "function", lambda: ["theirs", *original()])


def test_nested_blocks_install_once_and_restore_the_original(owner, patches):
    original = owner.function
    with patches.activate():
        with patches.activate():
            assert owner.function() == ["ours", "original"]
        assert owner.function() == ["ours", "original"]
    assert owner.function is original


def test_patch_that_starts_inside_a_block_outlives_it(owner, patches):
    with patches.activate():
        (foreign := make_foreign_patch(owner)).start()
    assert owner.function() == ["theirs", "original"]
    foreign.stop()
    assert owner.function() == ["original"]
    with patches.activate():
        assert owner.function() == ["ours", "original"]


def test_patch_that_stops_inside_a_block_stays_stopped_and_ours_is_reinstalled(owner, patches):
    original = owner.function
    (foreign := make_foreign_patch(owner)).start()
    with patches.activate():
        assert owner.function() == ["ours", "theirs", "original"]
        foreign.stop()
        with patches.activate():
            assert owner.function() == ["ours", "original"]
    assert owner.function is original


def test_inherited_attribute_is_inherited_again_afterwards():
    subclass = type("Subclass", (dict,), {})
    with PatchSet(lambda: [(subclass, "get", lambda original, *args: "ours")]).activate():
        assert subclass().get("key") == "ours"
    assert "get" not in vars(subclass)
