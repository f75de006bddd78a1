import importlib.util

import pytest

import ferrule

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["test_*.py"]


@pytest.fixture(autouse=True)
def on_pytorch():
    """The interpreter would take seconds for each token."""
    with ferrule.settings(cpu_backend="auto"):
        yield


@pytest.fixture
def captures(monkeypatch):
    """The loops run as on a GPU. A stand-in graph repeats the step that it captured, and overwrites one result."""
    import torch

    from ferrule.generation import step_graphs

    made = []

    class Graph:
        def __init__(self, step):
            self.step, self.result = step, torch.empty(0)

        def replay(self):
            if (result := self.step()) is not None:
                self.result.data = self.result.to(result.dtype)
                self.result.resize_(result.shape).copy_(result)

    def capture(step):
        with torch.inference_mode(False):
            made.append(Graph(step))
        return made[-1], made[-1].result

    monkeypatch.setattr(step_graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(step_graphs, "_capture", capture)
    return made


@pytest.fixture(params=["plain", "graphs"])
def either_loop(request):
    if request.param == "graphs":
        request.getfixturevalue("captures")
