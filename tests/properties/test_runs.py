from hypothesis import given, note

from m4trix_trio.testing import explore

from .budget import cases
from .lockstep.world import World
from .scenarios import scenarios


@cases()
@given(scenarios)
def test_the_plane_does_what_the_model_says(scenario):
    note(repr(scenario))
    explore(World(scenario).play, seed=scenario.seed)
