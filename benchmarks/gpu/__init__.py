"""jaxrnn on a GPU: `make gpu` measures on one, and `make gpu-compile` counts without one."""
