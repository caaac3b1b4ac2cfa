import pytest


@pytest.fixture
def project(project):
    """Start each command in a new interpreter, because plugins depend on its finalization."""
    project.start_in_fork = project.start
    return project
