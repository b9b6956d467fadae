"""Fixtures of the tests of inference."""

from tests.support.inference_cases import no_kernels  # noqa: F401
