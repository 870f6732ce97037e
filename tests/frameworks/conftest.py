import pytest

pytest.register_assert_rewrite("tests.frameworks.rounds")


def pytest_configure(config):
    config.addinivalue_line("markers", "newest: needs what the oldest frameworks that we support lack")
