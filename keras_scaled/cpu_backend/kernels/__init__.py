"""The kernels, compiled by Numba. Only the build subprocess imports this package."""
