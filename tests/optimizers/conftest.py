import warnings

import pytest

import optim


@pytest.fixture(autouse=True)
def fail_on_numerical_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", optim.NumericalWarning)
        yield
