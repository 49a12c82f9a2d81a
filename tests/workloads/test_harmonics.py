import numpy as np
import pytest
import torch
from scipy import special

from perflab.errors import InputError
from perflab.workloads import harmonics, harmonics_disco
from perflab.workloads.harmonics import Grid

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL_GRIDS = [Grid(9, 16), Grid(8, 15), Grid(12, 6)]


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = (torch.as_tensor(value).numpy(force=True) for value in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def scipy_harmonics(grid):
    """Y[l, m, latitude, longitude]."""
    n = np.arange(grid.degrees)
    phi = 2 * np.pi * np.arange(grid.nlon) / grid.nlon
    return special.sph_harm_y(*np.ix_(n, n, grid.colatitudes(), phi))


@pytest.mark.parametrize("nlat", [2, 3, 8, 9, 180])
def test_weights_integrate_every_polynomial_that_they_can(nlat):
    grid = Grid(nlat, 4)
    legendre = special.eval_legendre(np.arange(nlat)[:, None], np.cos(grid.colatitudes()))
    np.testing.assert_allclose(legendre @ grid.weights(), [2] + [0] * (nlat - 1), atol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grid", SMALL_GRIDS)
def test_transform_and_its_gradient_equal_the_sum_over_scipys_harmonics(grid, device):
    x = harmonics.fields(2, 3, grid=grid, device=device)
    kernel = scipy_harmonics(grid).conj() * grid.weights()[:, None] * 2 * np.pi / grid.nlon
    expected = torch.einsum("lmij,abij->ablm", torch.tensor(kernel, device=device), x.cdouble())
    actual = harmonics.real_sht(x, harmonics.basis(grid, device=device))
    assert_close(actual, expected)
    upstream = harmonics.coefficients(2, 3, grid=grid, device=device)
    assert_close(*(torch.autograd.grad(y, x, upstream.to(y))[0] for y in (actual, expected)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grid", SMALL_GRIDS)
def test_inverse_and_its_gradient_equal_the_sum_over_scipys_harmonics(grid, device):
    a = harmonics.coefficients(2, grid=grid, device=device)
    order = np.arange(grid.degrees)[:, None, None]
    both_signs = np.where((order == 0) | (2 * order == grid.nlon), 1, 2)
    kernel = torch.tensor(scipy_harmonics(grid) * both_signs, device=device)
    expected = torch.einsum("lmij,alm->aij", kernel, a.cdouble()).real
    actual = harmonics.inverse_real_sht(a, harmonics.basis(grid, device=device))
    assert_close(actual, expected)
    upstream = harmonics.fields(2, grid=grid, device=device)
    assert_close(*(torch.autograd.grad(y, a, upstream.to(y))[0] for y in (actual, expected)))


@pytest.mark.parametrize("device", DEVICES)
def test_round_trip_at_one_degree(device):
    basis = harmonics.basis(Grid(), device=device)
    a = harmonics.coefficients(grid=Grid(), device=device)
    assert a.shape == (90, 90)
    assert_close(harmonics.real_sht(harmonics.inverse_real_sht(a, basis), basis), a)


def brute_force_disco(x, layer):
    """The definition term by term, with distances from points in space."""
    grid = layer.grid
    theta, phi = np.ix_(grid.colatitudes(), 2 * np.pi * np.arange(grid.nlon) / grid.nlon)
    xyz = np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta) + 0 * phi
    points = np.stack(xyz, axis=-1)
    rho = 2 * np.arcsin(np.minimum(1, np.linalg.norm(points[:, :1, None] - points, axis=-1) / 2))
    d = 1.001 * np.pi / (grid.nlat - 1) / 2
    hats = np.stack([np.maximum(0, 1 - abs(rho - k * d) / d) for k in (0, 1)])
    psi = hats * grid.weights()[:, None] / (2 * grid.nlon)
    psi /= psi.sum(axis=(2, 3)).mean(axis=1)[:, None, None, None] + 1e-9
    shifted = torch.stack([x.double().roll(-p, -1) for p in range(grid.nlon)])
    psi = torch.tensor(psi, device=x.device)
    y = torch.einsum("ktij,pbcij,ock->botp", psi, shifted, layer.weight.double())
    return y + layer.bias[:, None, None]


def with_gradients(y, x, layer):
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], upstream)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grid", SMALL_GRIDS)
@pytest.mark.parametrize("form", harmonics_disco.FORMS)
def test_disco_and_its_gradients_equal_the_brute_force_sum(form, grid, device):
    layer = harmonics_disco.FORMS[form](grid, 3, 5).to(device)
    x = harmonics.fields(2, 3, grid=grid, device=device)
    expected = with_gradients(brute_force_disco(x, layer), x, layer)
    for ours, theirs in zip(with_gradients(layer(x), x, layer), expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
def test_disco_forms_agree_at_one_degree(device):
    x = harmonics.fields(1, 4, grid=Grid(), device=device)
    layers = [form(Grid()).to(device) for form in harmonics_disco.FORMS.values()]
    first, *others = [with_gradients(layer(x), x, layer) for layer in layers]
    for other in others:
        for ours, theirs in zip(other, first, strict=True):
            assert_close(ours, theirs, 1e-4)


def test_a_wrong_shape_is_refused():
    grid, x = Grid(9, 16), torch.zeros(1, 4, 16, 9)
    with pytest.raises(InputError, match=r"ends in \(9, 16\)"):
        harmonics.real_sht(x, harmonics.basis(grid))
    with pytest.raises(InputError, match=r"ends in \(5, 5\)"):
        harmonics.inverse_real_sht(x, harmonics.basis(grid))
    with pytest.raises(InputError, match=r"ends in \(1, 4, 9, 16\)"):
        harmonics_disco.LongitudeFFT(grid)(x)
    with pytest.raises(InputError, match="at least 2 × 2"):
        Grid(1, 16)
