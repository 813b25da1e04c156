"""Tables with categories: long ones, which a lattice sums, and those with constant numbers."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import torchparzen as tp
from torchparzen._engine.methods.lattice import Lattice


@pytest.fixture
def lattice_sums(monkeypatch):
    calls, attempt = [], Lattice.attempt
    monkeypatch.setattr(Lattice, "attempt", lambda *given: calls.append(1) or attempt(*given))
    return calls


def numbers_and_labels(n):
    numbers = torch.randn(n)
    return numbers, (numbers + torch.randn(n)).round()


def test_a_row_whose_labels_no_other_shares_has_a_score(lattice_sums):
    numbers, labels = numbers_and_labels(20_000)
    rows = torch.stack([numbers.round(), labels], 1)
    found = tp.loo_log_density(rows, categorical=[0, 1])
    assert lattice_sums
    assert_close(
        found, tp.loo_log_density(rows, categorical=[0, 1], method="direct"), rtol=0, atol=1e-4
    )


def test_information_with_labels_and_copies_takes_the_lattice(lattice_sums):
    numbers, labels = (torch.cat([x, x[:5]]) for x in numbers_and_labels(12_000))
    found = tp.mutual_information(numbers, labels, "scott", categorical=[1])
    assert lattice_sums
    direct = tp.mutual_information(numbers, labels, "scott", categorical=[1], method="direct")
    assert_close(found, direct, rtol=0, atol=1e-4)


@pytest.mark.parametrize("rule", ["scott", "silverman", "sheather-jones"])
def test_a_rule_takes_constant_numbers_beside_labels(rule):
    frame = pd.DataFrame({"size": [0.3, 0.1 + 0.2] * 3, "kind": list("aabbcc")})
    length = tp.select_bandwidth(frame, rule).scale[0].item()
    assert 0.01 < length < 1
    assert tp.density(frame, frame, rule) == pytest.approx(
        np.full(6, stats.norm.pdf(0, 0, length) / 3)
    )
