"""The fused functions, traced as a run would trace them, short of generating code."""

import functools
import importlib
import pkgutil

import pytest
import torch
from torch.utils._pytree import tree_map_only

from meshwright import ops
from meshwright.ops import fusion
from meshwright.ops.choice import CHOICE
from tests.ops.calls import assert_near, fused_calls, outcome

CALLS = fused_calls(torch.bfloat16)
ANY_ROWS = ("weighted_swiglu", "weighted_swiglu_backward")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that have been traced."""
    traced, backend = [], torch._dynamo.lookup_backend("aot_eager")

    def record(graph, inputs):
        traced.append(graph)
        return backend(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda f, options, real=torch.compile, **keys: real(f, backend=record, **keys)
    )
    monkeypatch.setattr(CHOICE, "compile", True)
    as_on_cuda = functools.cache(lambda function, _, real=fusion.compiled_form.__wrapped__: real(function, False))
    monkeypatch.setattr(fusion, "compiled_form", as_on_cuda)
    yield traced
    torch.compiler.reset()


def test_every_fused_function_has_a_call():
    modules = [importlib.import_module(f"{ops.__name__}.{m.name}") for m in pkgutil.iter_modules(ops.__path__)]
    members = [member for module in modules for member in vars(module).values()]
    dispatch = fusion.fused(abs).__code__
    assert {f for f in members if getattr(f, "__code__", None) is dispatch} == {f for f, _ in CALLS.values()}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_that_equals_eager(name, graphs, monkeypatch):
    function, arguments = CALLS[name]
    outcome(function, arguments)
    actual = outcome(function, arguments)
    monkeypatch.undo()
    assert len(graphs) == 1
    assert_near(actual, outcome(function, arguments), 0)


@pytest.mark.parametrize("name", ANY_ROWS)
def test_one_graph_serves_every_number_of_rows(name, graphs):
    function, arguments = CALLS[name]
    assert [len(outcome(function, tuple(x[:rows] for x in arguments))[0]) for rows in range(13)] == list(range(13))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ANY_ROWS])
def test_the_cpu_traces_it_once_for_each_kind_of_arguments(name, monkeypatch):
    traced, (function, arguments) = [], CALLS[name]
    expected = outcome(function, arguments)
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda graph, *_, **__: traced.append(graph) or graph)
    monkeypatch.setattr("meshwright.ops.traced._cache_path", lambda *_: None)
    monkeypatch.setattr(fusion, "compiled_form", functools.cache(fusion.compiled_form.__wrapped__))
    CHOICE.compile = True
    outcome(function, tree_map_only(torch.Tensor, torch.ones_like, arguments))
    assert_near(outcome(function, arguments), expected, 0)
    assert len(traced) == 1


def test_more_shapes_than_torch_allows_by_default(graphs):
    double = fusion.fused(lambda x: 2 * x)
    assert [double(torch.ones(size)).sum() for size in range(1, 11)] == list(range(2, 22, 2))
    assert len(graphs) == 10
