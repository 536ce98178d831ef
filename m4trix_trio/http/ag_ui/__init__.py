"""AG-UI 1.0, for `expose(protocol="ag-ui")`.

It knows the assistant's events by their names and their JSON, as any client does, and so does not import the assistant.
"""

from .endpoint import AgUiEndpoint, check_triggers

__all__ = ["AgUiEndpoint", "check_triggers"]
