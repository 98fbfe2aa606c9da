import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import stained

from histograph.features.texture import texture_of
from histograph.grading.alarms import TamperAlarm
from histograph.grading.batch import Sample
from histograph.grading.certificate import certify, group_of
from histograph.grading.safeguards import Safeguards

CLASSES = 3


def bag(label, rng, tiles=6, width=5):
    features = (rng.normal(size=(tiles, width)) + 1.5 * np.eye(width)[label]).astype(np.float32)
    return Sample(features, 256.0 * np.stack(np.divmod(np.arange(tiles), 3), axis=1), tile_level0_px=256)


def posterior(sample):
    """Of a grader that sees one tile, so that it is often unsure."""
    return (1.5 * sample.x[0, :CLASSES].double()).softmax(dim=0).numpy()


@pytest.fixture(scope="module")
def safeguards():
    rng, rows = np.random.default_rng(0), np.arange(600)
    samples = [bag(row % CLASSES, rng) for row in rows]
    return Safeguards.fit(samples, rows % CLASSES, rows, rows, rows, np.stack(list(map(posterior, samples))))


def review(safeguards, sample, coverage=0.9):
    return safeguards.review(sample, int(posterior(sample).argmax()), posterior(sample), coverage)


@pytest.mark.parametrize("coverage", [0.85, 0.95])
def test_sets_cover_new_slides_as_stated_and_few_are_novel(safeguards, coverage):
    rng = np.random.default_rng(1)
    reviews = [review(safeguards, bag(row % CLASSES, rng), coverage) for row in range(900)]
    assert np.mean([row % CLASSES in r.grade_set for row, r in enumerate(reviews)]) == pytest.approx(coverage, abs=0.04)
    assert all(("uncertain" in r.reasons) == (len(r.grade_set) > 1) for r in reviews)
    assert np.mean([r.novelty > 1 for r in reviews]) < 0.03


def test_too_few_held_out_slides_for_the_coverage_give_every_class(safeguards):
    assert review(safeguards, bag(0, np.random.default_rng(0)), 0.999).grade_set == [0, 1, 2]


def test_other_tissue_is_unlike_the_training_data(safeguards):
    sample = bag(0, np.random.default_rng(2))
    assert "unlike the training data" in review(safeguards, sample.with_vectors(sample.vectors + 3)).reasons


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_the_certified_number_of_votes_is_exact(ballots):
    winner, certified = certify(np.bincount(ballots, minlength=4))
    changed_to_flip = [
        sum(a != b for a, b in zip(ballots, other, strict=True))
        for other in itertools.product(range(4), repeat=len(ballots))
        if np.bincount(other, minlength=4).argmax() != winner
    ]
    assert certified == min(changed_to_flip) - 1


def test_no_change_of_the_certified_tiles_moves_the_vote(safeguards):
    """Exhaustively: each tile is removed, or replaced by the most telling tile of each class, or one is added."""
    rng, voter = np.random.default_rng(3), safeguards.voter
    forgeries, tight = [None, *(4 * np.eye(5, dtype=np.float32)[:CLASSES])], []
    for sample in (bag(label % CLASSES, rng) for label in range(5)):
        vote, certified = voter.vote(sample)
        places = np.concatenate([sample.coords, [[768, 0], [1024, 0]]])  # one new group, and one shared

        def votes_after(count, sample=sample, places=places):
            for rows, forged in itertools.product(
                itertools.combinations(range(8), count), itertools.product(forgeries, repeat=count)
            ):
                tiles = dict(enumerate(sample.x.numpy())) | dict(zip(rows, forged, strict=True))
                kept = [row for row, tile in tiles.items() if tile is not None]
                yield voter.vote(sample.with_tiles(np.stack([tiles[row] for row in kept]), places[kept]))[0]

        assert set(votes_after(certified)) == {vote}
        tight.append((certified, any(other != vote for other in votes_after(certified + 1))))
    assert all(is_tight for _, is_tight in tight)
    assert max(tight)[0] >= 2


@pytest.mark.parametrize("side", [320, None])
def test_a_tiles_group_depends_on_its_own_place_alone(side):
    coords = 1000 + 320.0 * np.stack(np.divmod(np.arange(16), 4), axis=1)
    sample = Sample(np.zeros((16, 2), np.float32), coords, tile_level0_px=side)
    assert len(set(group_of(sample, 4))) >= (16 if side else 8)
    assert (group_of(sample.with_tiles(sample.x[5::2].numpy(), coords[5::2]), 4) == group_of(sample, 4)[5::2]).all()


def test_the_tamper_alarm_finds_a_changed_tile_at_its_false_alarm_rate():
    rng = np.random.default_rng(0)
    slides = [
        np.stack([stained(32, 32, seed=9 * s + t, contrast=rng.uniform(5, 25)) for t in range(9)]) for s in range(300)
    ]
    slides = [(slide + rng.normal(0, 0.5, slide.shape)).round().clip(0, 255) for slide in slides]
    textures = [torch.from_numpy(texture_of(slide.astype(np.uint8))) for slide in slides]
    alarm = TamperAlarm.fit(textures[:150], np.arange(150))
    assert 0.01 <= np.mean([alarm(texture) > 1 for texture in textures[150:]]) <= 0.11
    slides[-1][4] += rng.choice([-2, 2], slides[-1][4].shape)
    texture = texture_of(torch.tensor(slides[-1]).float())
    assert np.allclose(texture[:4], textures[-1][:4], atol=1e-3)
    assert alarm(texture) > 1
    assert (alarm.by_tile(texture) > 1).tolist() == [tile == 4 for tile in range(9)]
