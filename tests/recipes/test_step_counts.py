"""Each recipe runs for as long as docs/recipes.md says."""

import pytest

from simcse_st.recipes import make_recipe

STEPS_PER_EPOCH = 2000


@pytest.mark.parametrize("name", ["robust", "prompt", "distil"])
def test_compute_step_count_caps_augmented_recipes(name):
    assert make_recipe(name).compute_step_count(STEPS_PER_EPOCH) == 800
    assert make_recipe(name, dev="none").compute_step_count(STEPS_PER_EPOCH) == 500
    assert make_recipe(name).compute_step_count(7) == make_recipe(name, dev="none").compute_step_count(7) == 70


@pytest.mark.parametrize("dev", [{}, {"dev": "none"}])
@pytest.mark.parametrize(("name", "epochs"), [("unsup", 1), ("sbert", 1), ("sup", 3), ("sup-robust", 3)])
def test_compute_step_count_uses_epochs_for_other_recipes(name, epochs, dev):
    assert make_recipe(name, **dev).compute_step_count(STEPS_PER_EPOCH) == epochs * STEPS_PER_EPOCH


def test_compute_step_count_does_not_cap_an_explicit_length():
    assert make_recipe("robust", dev="none", max_steps=900).compute_step_count(7) == 900
    assert make_recipe("robust", dev="none", epochs=20).compute_step_count(STEPS_PER_EPOCH) == 20 * STEPS_PER_EPOCH
