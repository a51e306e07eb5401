"""Local folders and object stores, behind one interface: a `Place`, and the functions of `files`."""
