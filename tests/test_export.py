"""Programs that are exported or traced give the eager values and gradients."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from tests.test_process import run
from torchparzen._engine import backends

ANY_COUNT = ({0: Dim("queries", min=2)},)
FEW, MANY = 5, 200  # on either side of the size at which sweeps replace the dense formula


def points(count):
    return torch.randn(count, 2, dtype=torch.float64)


class Model(nn.Module):
    """Both modules, and a function for each of the engine's operators."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2, dtype=torch.float64)
        self.density = tp.nn.ParzenDensity(points(900), 0.4, learn_samples=True)
        self.classifier = tp.nn.ParzenClassifier(points(20), torch.arange(20) % 2, 0.7)
        self.weights = nn.Parameter(points(900)[:, 0].relu())

    def forward(self, x):
        x, samples = self.linear(x), self.density.samples
        return (
            self.density(x),
            self.classifier(x),
            tp.log_density(x, samples, 0.5, weights=self.weights),
            tp.knn_log_density(x, samples, 3),
            tp.Parzen(samples[:30, 0], 0.5).cdf(x[:, 0]),
        )


def with_gradients(model, x):
    results = model(x)
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(sum(y.sin().sum() for y in results), parameters)
    return results, dict(zip(names, found, strict=True))


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    model = Model()
    return model, export(model, (points(FEW),), dynamic_shapes=ANY_COUNT)


@pytest.mark.parametrize("how", ["as it is", "decomposed", "strict"])
def test_an_exported_program_trains_at_any_number_of_queries(exported, how):
    model, program = exported
    if how == "decomposed":
        program = program.run_decompositions()
    if how == "strict":
        program = export(model, (points(MANY),), dynamic_shapes=ANY_COUNT, strict=True)
    module = program.module()
    for x in (points(FEW), points(MANY)):
        assert_close(with_gradients(module, x), with_gradients(model, x))


def test_an_exported_program_runs_sweeps_and_has_every_derivative(exported, monkeypatch):
    (model, program), x, ran = exported, points(MANY), []
    sweep = backends.NUMBA.run
    monkeypatch.setattr(backends.NUMBA, "run", lambda x: ran.append(x) or sweep(x))
    module, samples = program.module(), model.density.samples.detach()

    def exact(x):
        return oracle.log_density(model.linear(x), samples, scale=x.new_tensor(0.4)).sum()

    def ours(x):
        return module(x)[0].sum()

    with torch.inference_mode():
        assert_close(ours(x), exact(x))
    assert ran
    assert_close(torch.func.grad(ours)(x), torch.func.grad(exact)(x))
    direction, hvp = points(MANY), torch.autograd.functional.hvp
    assert_close(hvp(ours, x, direction), hvp(exact, x, direction))


def test_a_saved_program_trains_in_a_process_that_only_imports_the_package(exported, tmp_path):
    (model, program), x = exported, points(FEW)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, with_gradients(model, x)[1]), tmp_path / "expected.pt")
    script = f"""
        module = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        x, expected = torch.load({str(tmp_path / "expected.pt")!r})
        sum(y.sin().sum() for y in module(x)).backward()
        print(all(torch.allclose(p.grad, expected[name]) for name, p in module.named_parameters()))
    """
    assert run(script) == "True"
