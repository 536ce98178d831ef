from hypothesis import given, note

from m4trix_trio.testing import explore

from .budget import cases
from .lockstep.world import World
from .scenarios import scenarios


@cases()
@given(scenarios)
def test_the_plane_does_what_the_model_says(scenario):
    note(repr(scenario))
    world = World(scenario)
    try:
        explore(world.play, seed=scenario.seed)
    finally:
        world.raise_first_problem()
