"""Modules on mixed tables: what they learn, and that labels survive torch's tools."""

import copy
import datetime
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchparzen as tp
from tests.test_category_reading import CODES, EXPECTED, FRAME, H, by_the_book
from tests.test_states import assert_refused, blank_like, mean, moving_average

Density, Classifier = tp.nn.ParzenDensity, tp.nn.ParzenClassifier


def reloaded(module, arithmetic=lambda state: state):
    blank = blank_like(module).double()
    blank.load_state_dict(arithmetic(module.state_dict()))
    return blank


@pytest.mark.parametrize("structure", ["diagonal", "full"])
def test_the_smoothing_has_its_gradient(structure):
    module = Density(FRAME, H, structure=structure)
    module(FRAME).sum().backward()
    logs = torch.tensor(H, dtype=torch.float64).log().requires_grad_()
    expected = by_the_book(CODES, h=logs.exp())
    (slopes,) = torch.autograd.grad(expected.sum(), logs)
    assert_close(module.raw_bandwidth.grad, slopes.diag() if structure == "full" else slopes)
    module.raw_bandwidth.data.normal_()
    assert_close(tp.log_density(FRAME, FRAME, module.bandwidth), module(FRAME))


def test_weight_decay_moves_no_category():
    module = Density(FRAME, H, learn_samples=True, learn_bandwidth=False)
    optimiser = torch.optim.AdamW(module.parameters(), lr=0.1, weight_decay=3)
    for _ in range(3):
        optimiser.zero_grad()
        module.loo_log_density().sum().backward()
        optimiser.step()
    rows = torch.cat([module.samples.detach()[:, :1], CODES[:, 1:]], 1)
    assert not rows.allclose(CODES)
    expected = by_the_book(CODES, rows)
    for same in (
        module,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        reloaded(module),
    ):
        assert_close(same(FRAME), expected)
    assert_close(module.state_dict()["samples"], rows)

    module.load_state_dict(Density(FRAME[:4], H).state_dict())
    assert_close(module(FRAME), by_the_book(CODES, CODES[:4]))
    module.samples = torch.nn.Parameter(CODES.flip(0))
    assert_close(module(FRAME), EXPECTED)


def test_an_average_keeps_the_categories_or_is_refused():
    codes = FRAME.assign(kind=CODES[:, 1].numpy() * 1001 + 7).astype({"x": "f"})
    module = Density(codes, H, categorical="kind")
    assert_close(reloaded(module, moving_average)(codes), EXPECTED, rtol=1e-4, atol=0)
    averaged = torch.optim.swa_utils.AveragedModel(module, use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(module)
    assert_close(averaged(codes), EXPECTED.float())

    state, other = module.state_dict(), Density(codes[::-1], H, categorical="kind").state_dict()
    assert_refused(module, mean(state, other), "hold the same rows")
    assert_refused(module, {key: x.bfloat16() for key, x in state.items()}, "cannot hold their")
    renamed = Density(FRAME.replace("cat", "cow"), H).state_dict()
    assert_refused(module, mean(Density(FRAME, H).state_dict(), renamed), "categories")


def test_codes_that_need_double_precision():
    frame = FRAME.assign(kind=CODES[:, 1].numpy() + 2**24)
    module = Density(frame, H, categorical="kind")
    assert_close(reloaded(module)(frame), EXPECTED)
    assert_refused(Density(CODES.float()), module.state_dict(), "double")
    with pytest.raises(ValueError, match="cannot tell apart"):
        module.float()(frame)


def test_dates_and_weightless_rows_survive_a_state():
    days = [datetime.datetime(2020, 1, 1 + int(k)) for k in (5, *CODES[:, 1])]
    frame = pd.concat([FRAME[:1], FRAME]).assign(kind=days)
    module = Density(frame, H, categorical="kind", weights=[0] + [1] * 6)
    found = reloaded(module)(frame)
    assert found[0] == -math.inf
    assert_close(found[1:], EXPECTED)


def test_ensembles_compile_and_export():
    members = [Density(frame, H, learn_samples=True) for frame in (FRAME, FRAME[::-1])]
    stacked = torch.func.stack_module_state(members)
    scores = torch.vmap(lambda *state: torch.func.functional_call(members[0], state, FRAME))
    assert_close(scores(*stacked), EXPECTED.expand(2, 6))
    compiled = torch.compile(members[0], backend="eager", fullgraph=True)
    assert_close(compiled(CODES), EXPECTED)
    classifier = Classifier(FRAME, [0, 1] * 3, H)
    expected = by_the_book(CODES, CODES.view(3, 2, 3).transpose(0, 1)).T.log_softmax(-1)
    assert_close(classifier(FRAME), expected)
    assert_close(torch.export.export(classifier, (CODES,)).module()(CODES), expected)


def test_a_classifier_encodes_a_record_once():
    sizes = pd.Categorical(2 - CODES[:, 1].long().numpy(), [2, 1, 0], ordered=True)
    frame = FRAME.assign(kind=sizes)
    classifier, halves = Classifier(frame, [0, 0, 0, 1, 1, 1], H), CODES.view(2, 3, 3)
    expected = by_the_book(CODES, halves, categorical=[2]).T.log_softmax(-1)
    assert_close(classifier(frame.to_dict("records")), expected)


def test_many_long_labels_are_stored_once():
    labels = [f"https://example.org/catalogue/of/products/{k}" for k in range(10_000)]
    frame = pd.DataFrame({"page": labels, "x": np.arange(10_000.0) % 7})
    classifier = Classifier(frame, frame.x, 0.5)
    state = classifier.state_dict()
    assert sum(x.numel() for key, x in state.items() if "settings" in key) < 300_000
    loaded = reloaded(classifier, lambda state: mean(state, state, shares=[0.3, 0.7]))
    assert_close(loaded(frame[:3]), classifier(frame[:3]))
    assert loaded({"page": labels[9], "x": 2.4}).argmax() == 2
    damaged = state | {"settings": state["settings"].index_fill(0, torch.arange(900, 999), 1)}
    assert_refused(loaded, damaged, "damaged")
