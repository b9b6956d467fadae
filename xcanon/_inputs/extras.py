"""Optional dependencies."""

from importlib.util import find_spec


def require_extra(needed_by: str, module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{needed_by} needs `{module}`, which is not installed. Install xcanon with the extra "
            f'`{extra}`: from its checkout, pip install ".[{extra}]".',
            name=module,
        )
