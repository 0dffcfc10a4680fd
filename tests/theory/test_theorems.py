"""Theorems 1 and 2 on quadratics that meet Assumptions 1 to 4, with 4 as the proofs use it."""

import numpy as np
import pytest

from samplers.factories import make_index
from theory.paper_formulas import (
    compute_beta,
    compute_cube_roots,
    compute_exact_moments,
    enumerate_batches,
    evaluate_theorem_1,
)
from typicality.samplers import RepresentativeSampler
from typicality.theory import simple_error, two_stratum_error


class QuadraticProblem:
    """Row i has the gradient slope_i * A w + shift_i, where A = diag(1, mu). The mean loss is w.A w / 2.

    Slopes and shifts cancel over L, so Assumption 4 holds at every w. Without shifts, Assumption 3 holds
    with beta1 = 0 and beta2 the largest squared slope.
    """

    def __init__(self, high_size, low_size, *, mu=0.8, slope_stds=(1.0, 1.0), shift=0.0):
        self.sizes = high_size, low_size
        self.high = np.arange(high_size)
        self.curvatures = np.array([1, mu])
        row_count = high_size + low_size
        signs = (-1.0) ** np.arange(row_count)
        mean_slopes = np.repeat([row_count / high_size, 0], self.sizes)
        self.slopes = mean_slopes + np.repeat(slope_stds, self.sizes) * signs
        self.shifts = shift * signs[:, None]
        self.beta2 = np.max(self.slopes**2)

    def compute_loss(self, w):
        return w**2 @ self.curvatures / 2

    def compute_gradients(self, w):
        gradients = self.slopes[:, None] * self.curvatures * w + self.shifts
        np.testing.assert_allclose(
            gradients[self.high].sum(0) / len(gradients), self.curvatures * w, atol=1e-9
        )
        return gradients

    def run_sgd(self, n1, n2, step_count, run_count=100):
        """Return the mean loss after each step of Algorithm 2, at the theorem's step size of 1 / L = 1."""
        index = make_index(sum(self.sizes))
        sampler = RepresentativeSampler(index, n1 + n2, high=self.high, share=n1 / (n1 + n2))
        batches = (
            batch.indices for epoch in range(step_count * run_count) for batch in sampler.batches(epoch)
        )
        w = np.ones((run_count, 2))
        losses = []
        for _ in range(step_count):
            rows = np.array([next(batches) for _ in range(run_count)])
            w -= self.slopes[rows].mean(1)[:, None] * self.curvatures * w + self.shifts[rows].mean(1)
            losses.append(self.compute_loss(w).mean())
        return np.array(losses)

    def compute_alpha(self, n1, n2, w=(1.0, 1.0)):
        gradients = self.compute_gradients(np.array(w))
        return two_stratum_error(gradients, self.high, n1, n2).error / simple_error(gradients, n1 + n2)


@pytest.mark.parametrize("high_size", [200, 280])
def test_theorem_1_holds_when_every_gradient_vanishes_at_optimum(high_size):
    problem = QuadraticProblem(high_size, 400 - high_size, mu=0.9)
    contraction = evaluate_theorem_1(0.9, problem.beta2, *problem.sizes, 40, 10)
    assert contraction < 1
    assert (
        problem.run_sgd(40, 10, 12) <= problem.compute_loss(np.ones(2)) * contraction ** np.arange(1, 13)
    ).all()


def test_theorem_1_omits_noise_floor_when_beta1_is_positive():
    problem = QuadraticProblem(280, 120, shift=1.0)
    # With shifts, beta2 doubles, as |a + b|^2 <= 2 |a|^2 + 2 |b|^2.
    contraction = evaluate_theorem_1(0.8, 2 * problem.beta2, *problem.sizes, 40, 10)
    assert contraction**60 < 1e-6
    noise_floor = two_stratum_error(problem.compute_gradients(np.zeros(2)), problem.high, 40, 10).variance / 2
    assert problem.run_sgd(40, 10, 60)[-20:].mean() == pytest.approx(noise_floor, rel=0.25)
    assert noise_floor > 0.01


def test_theorem_1_halves_low_stratum_term_of_its_proof():
    problem = QuadraticProblem(4, 8, mu=1.0, slope_stds=(0.0, 3.0))
    w = np.ones(2)
    batches = enumerate_batches((range(4), 4), (range(4, 12), 4))
    exact_contraction = problem.compute_loss(
        w - problem.compute_gradients(w)[batches].mean(axis=1)
    ).mean() / problem.compute_loss(w)
    printed_contraction = evaluate_theorem_1(1.0, problem.beta2, 4, 8, 4, 4)
    low_term = (1 - 4 / 8) * 4 * (problem.beta2 + 1) / 8**2
    assert (
        printed_contraction < exact_contraction <= printed_contraction - low_term / 2 + low_term * 8 / 7 < 1
    )


def test_theorem_2_holds_with_proportional_allocation_or_high_variance_in_low_stratum():
    assert QuadraticProblem(320, 80).compute_alpha(40, 10) < 1
    assert QuadraticProblem(200, 200, slope_stds=(1.0, 10.0)).compute_alpha(40, 10) < 1


def test_theorem_2_fails_at_paper_allocation_and_worsens_with_batch_size():
    problem = QuadraticProblem(200, 200)
    assert problem.compute_alpha(40, 10) == pytest.approx(10.7, abs=0.05)
    assert problem.compute_alpha(80, 20) > 2 * problem.compute_alpha(40, 10)
    gradients = QuadraticProblem(6, 6).compute_gradients(np.ones(2))
    stratified_error = sum(
        compute_exact_moments(gradients, enumerate_batches((range(6), 4), (range(6, 12), 1)))
    )
    assert stratified_error > sum(compute_exact_moments(gradients, enumerate_batches((range(12), 5))))


def test_printed_optimal_beta_violates_condition_9():
    assert compute_beta(320, 80, 40, 10) == 1  # condition (9) requires beta >= 1
    first, second = compute_cube_roots(50)
    assert 1 / (2 * first + second) == pytest.approx(0.207, abs=5e-4)
    assert 1 / (2 * (first + second)) == pytest.approx(0.994, abs=5e-4)
    corrected_beta = 1 / (2 * sum(compute_cube_roots(50, extra_term=50**2 / 16)))  # Cardano's formula in full
    assert corrected_beta == pytest.approx(np.roots([4 * 50, -4 * 50, 0, -1]).real.max())
    assert corrected_beta == pytest.approx(1.005, abs=5e-4)


def test_optimal_beta_depends_on_gradients_as_well_as_batch_size():
    def find_optimal_beta(low_std):
        problem = QuadraticProblem(200, 200, slope_stds=(1.0, low_std))
        n1 = min(range(25, 50), key=lambda n1: problem.compute_alpha(n1, 50 - n1))
        return compute_beta(200, 200, n1, 50 - n1)

    assert find_optimal_beta(1.0) == 1
    assert find_optimal_beta(10.0) > 1.3
