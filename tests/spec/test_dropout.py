"""The statistics of dropout's bits. The seeds are fixed, and a fair generator passes each bound of 5 sigma."""

import itertools

import numpy as np
import pytest

from flashgen.spec import dropout

SIGMAS = 5
SIDE = 256
ROWS, KEYS = np.ogrid[:SIDE, :SIDE]


def bits(seed=0, batch=0, head=0, query=0, key=0):
    return dropout.random_bits(seed, batch, head, ROWS + query, KEYS + key)


def signs(values):
    """Each of the 16 bits, as 1 or -1."""
    return np.unpackbits(values.reshape(-1, 1).view(np.uint8), axis=1).astype(np.float32) * 2 - 1


def worst_correlation(first, second):
    """Between any bit of one and any bit of the other, in sigmas."""
    return np.abs(signs(first).T @ signs(second)).max() / first.size**0.5


def chi_square_sigmas(values, bins):
    counts = np.bincount(values.ravel(), minlength=bins)
    return abs(((counts - counts.mean()) ** 2).sum() / counts.mean() - (bins - 1)) / (2 * (bins - 1)) ** 0.5


def test_philox_gives_the_known_answer_of_its_authors():
    assert dropout.philox(np.uint64(0), np.uint64(0)) == (0x257A3673, 0xCD26BE2A)


def test_every_level_is_as_likely():
    assert chi_square_sigmas(bits(head=np.arange(16)[:, None, None]), dropout.LEVELS) < SIGMAS


@pytest.mark.parametrize(
    "change",
    [
        *({"seed": seed} for seed in (1, 2, -1, 1 << 31, 1 << 32, -(1 << 63))),
        *({axis: step} for axis in ("batch", "head") for step in (1, 2, 256)),
        *({axis: step} for axis in ("query", "key") for step in (1, 2, 7, 8, 16, 128, 1 << 16, 1 << 30)),
        *({"query": step, "key": sign * step} for step in (1, 8) for sign in (1, -1)),
    ],
    ids=str,
)
def test_neighbours_are_independent(change):
    first, second = bits(), bits(**change)
    assert worst_correlation(first, second) < SIGMAS
    assert chi_square_sigmas((first >> 12) * 16 + (second >> 12), 256) < SIGMAS


def test_no_index_can_stand_in_for_another():
    moved = [bits(**{axis: 1}) for axis in ("seed", "batch", "head", "query", "key")]
    assert max(itertools.starmap(worst_correlation, itertools.combinations(moved, 2))) < SIGMAS
    assert worst_correlation(bits()[ROWS < KEYS], bits().T[ROWS < KEYS]) < SIGMAS


def test_one_score_is_fair_across_consecutive_seeds():
    found = np.array([dropout.random_bits(seed, 0, 0, 0, 0) for seed in range(2048)])
    assert chi_square_sigmas(found >> 10, 64) < SIGMAS and worst_correlation(found[1:], found[:-1]) < SIGMAS


@pytest.mark.parametrize("axis", [0, 1])
def test_the_counts_of_rows_and_of_keys_are_binomial(axis):
    kept = dropout.keep_mask(7, 0.1, 0, 0, *np.ogrid[:1024, :1024]).sum(axis)
    scaled = (kept - 0.9 * 1024) / (0.09 * 1024) ** 0.5
    assert abs(scaled.mean()) < SIGMAS / 32 and abs(scaled.var() - 1) < SIGMAS * 2**0.5 / 32


def test_a_flipped_bit_of_the_counter_flips_each_result_bit_half_the_time():
    counters = np.random.default_rng(0).integers(0, 1 << 32, (2, 4096), dtype=np.uint64)
    for word, bit in itertools.product(np.eye(2, dtype=np.uint64)[..., None], range(32)):
        flips = np.array(dropout.philox(*counters)) ^ dropout.philox(*counters ^ word << bit)
        counts = (flips[..., None] >> np.arange(32, dtype=np.uint64) & 1).sum(1)
        assert np.abs(counts - 2048.0).max() < SIGMAS * 32


@pytest.mark.parametrize("p", [0, 1e-9, 2**-16, 0.001, 0.1, 0.5, 0.999, 1 - 1e-6])
def test_p_is_honoured_to_one_level(p):
    assert abs(dropout.threshold(p) / dropout.LEVELS - p) <= 2**-16
    assert dropout.keep_scale(p) == 1 / (1 - float(np.float32(p)))
    assert np.array_equal(dropout.keep_mask(0, p, 0, 0, ROWS, KEYS), bits() >= dropout.threshold(p))


def test_p_of_1_keeps_nothing():
    assert dropout.keep_scale(1) == 0 and not dropout.keep_mask(0, 1, 0, np.arange(8)[:, None, None], ROWS, KEYS).any()
