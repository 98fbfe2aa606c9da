"""Running work in other processes: beside this one, on each GPU, or on a Dask cluster."""
