"""A job, its folder, one step, and the loop over steps; and `verify`, `inspect` and `export`, which use them."""
