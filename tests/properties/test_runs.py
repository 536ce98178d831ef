from hypothesis import given, note

from m4trix_trio.testing import explore

from .budget import cases
from .lockstep.world import World
from .scenarios import scenarios, scenarios_with_sends


def play_in_step(scenario):
    note(repr(scenario))
    world = World(scenario)
    try:
        explore(world.play, seed=scenario.seed)
    finally:
        world.raise_first_problem()


@cases()
@given(scenarios)
def test_the_plane_does_what_the_model_says(scenario):
    play_in_step(scenario)


@cases(0.5)
@given(scenarios_with_sends)
def test_sends_wait_and_pass_the_bound_when_the_model_says(scenario):
    play_in_step(scenario)
