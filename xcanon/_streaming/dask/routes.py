"""Tells `entry_point` where a call with a Dask array goes. Dask is imported by the first."""

from functools import partial
from typing import Any

from ..._inputs.dispatch import DASK_ROUTES


def _take(route: str, *arguments: Any, **options: Any) -> Any:
    from . import form, rows, whitener

    module, name = route.split(".")
    modules = {"form": form, "rows": rows, "whitener": whitener}
    return getattr(modules[module], name)(*arguments, **options)


for _route in ("form.rank", "form.by_row", "form.by_pair", "rows.by_rows", "whitener.fit"):
    DASK_ROUTES[_route] = partial(_take, _route)
