"""How agents are connected: channels, bindings, the wiring check, routes and the graph."""
