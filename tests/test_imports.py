import subprocess
import sys

import pytest

import m4trix_trio
from m4trix_trio import stores


def test_a_program_in_memory_loads_nothing_for_databases_servers_or_joins():
    program = """if True:
        import sys, trio
        from m4trix_trio import AgentNetwork

        async def main():
            async with AgentNetwork.setup(lambda net: None).run():
                pass

        trio.run(main)
        print(*sys.modules)
    """
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unneeded = "stores.sql", "runtime.recovery", "runtime.remote", "runtime.bridge", "agents.joins", "agents.invoke"
    assert [name for name in unneeded if f"m4trix_trio.{name}" in loaded] == []


@pytest.mark.parametrize("package", [m4trix_trio, stores])
def test_every_public_name_is_listed_and_loads_and_no_other_does(package):
    assert set(package.__all__) <= set(dir(package))
    assert [name for name in package.__all__ if not hasattr(package, name)] == []
    assert not hasattr(package, "Bridges")
