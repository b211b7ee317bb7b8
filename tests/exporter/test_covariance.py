import numpy as np
import pytest
import torch

from sparsegate.exporter.compress.covariance import Covariance


@pytest.mark.parametrize("leading", [None, 7, 530])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_covariance_survives_a_large_mean(leading, weighted):
    rows = 580 + 0.01 * torch.randn(4000, 600, generator=torch.Generator().manual_seed(0))
    weights, covariance = torch.linspace(0.1, 1, 4000) ** weighted, Covariance(leading)
    for part in torch.arange(4000).split(1500):
        covariance.add(rows[part], weights[part] if weighted else None)
    expected = np.cov(rows.double().numpy().T, aweights=weights.numpy(), ddof=0)
    np.testing.assert_allclose(covariance.matrix(), expected[:, :leading], atol=1e-7)
    np.testing.assert_allclose(covariance.mean, np.average(rows.double(), 0, weights.double()), atol=1e-4)


@pytest.mark.parametrize("widest", [5, 6])
def test_second_moments_are_a_diagonal_for_rows_that_are_too_wide(widest):
    rows, covariance = 1 + torch.randn(50, 6, generator=torch.Generator().manual_seed(0)), Covariance(widest=widest)
    covariance.add(rows)
    expected = rows.T @ rows / 50
    torch.testing.assert_close(covariance.matrix(centred=False), expected if widest == 6 else expected.diagonal())
