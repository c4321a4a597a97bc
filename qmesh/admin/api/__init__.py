"""The routes, one subject to a module. A module takes part by having a `routes`."""
