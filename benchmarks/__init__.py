"""Measurements of nexrun beside its peers. `bin/bench` runs them."""
