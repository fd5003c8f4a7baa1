"""Which pages a PagedKVCache shares, copies, finds and gives back."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest
import torch

import tilewise
from inputs import Maker
from mirrored_cache import MirroredCache
from scripts import run_script


def test_hard_case_18_forks_under_a_window_freed_in_every_order(make):
    for order in permutations(range(3)):
        mirror = MirroredCache(make, pages=10, page_size=4, window=8)
        parent = mirror.computed(range(22))
        branches = [parent, mirror.fork(parent), mirror.fork(parent)]
        mirror.run(branches, [[100], [101, 102, 103], [104]])
        assert mirror.cache.block_table(parent)[:4] == [-1, -1, -1, 3]

        remaining = list(branches)
        for index in order:
            mirror.free(branches[index])
            remaining.remove(branches[index])
            held = {page for each in remaining for page in mirror.cache.block_table(each)} - {-1}
            assert mirror.cache.stats().used_pages == len(held)
            if remaining:
                mirror.run(remaining, [[200 + index]] * len(remaining))
        whole_pool = mirror.computed(range(1000, 1040))
        assert sorted(mirror.cache.block_table(whole_pool)) == list(range(10))


def test_hard_case_18_the_same_tokens_twice_write_no_shared_page(make):
    mirror = MirroredCache(make, pages=8, page_size=4, window=8)
    prompt = list(range(8))
    pages = mirror.cache.block_table(mirror.computed(prompt))
    before = mirror.pool_bits(pages)

    second = mirror.add(prompt)
    assert mirror.cache.length(second) == 8
    assert mirror.cache.block_table(second) == pages
    mirror.truncate(second, 7)
    mirror.run([second], [[99]])
    assert torch.equal(mirror.pool_bits(pages), before)


def test_hard_case_19_never_a_false_or_stale_hit(make):
    """The constant hash is in the C++ tests."""
    mirror = MirroredCache(make, pages=4, page_size=4)
    first, second = [1, 2, 3, 4], [5, 6, 7, 8]
    mirror.free(mirror.computed(first + second, "a"))
    assert mirror.match(first + second, "b") == 0
    assert mirror.match(second, "a") == 0

    mirror.free(mirror.computed([9, 9, 9, 9], "a"))
    assert mirror.match([9, 9, 9, 9, *second], "a") == 4

    hit = mirror.add(first + second, "a")
    other = mirror.computed(range(20, 28), "a")
    mirror.assert_contents(hit)
    assert mirror.cache.length(hit) == 8
    mirror.free(hit)
    mirror.run([other], [list(range(28, 36))])
    assert mirror.match(first + second, "a") == 0


def test_a_match_ends_at_the_token_inside_any_page(make):
    mirror = MirroredCache(make, pages=16, page_size=4)
    mirror.computed(range(10))
    assert [mirror.match([*range(length), -1]) for length in range(12)] == [*range(11), 10]
    branch = mirror.computed([*range(6), 50, 51, 52])
    mirror.assert_contents(branch)
    assert mirror.match(range(10)) == 10


def test_tokens_are_found_only_once_every_layer_is_written(make):
    mirror = MirroredCache(make, pages=4)
    sequence, tokens = mirror.add(), [1, 2, 3]
    step = mirror.append([sequence], [tokens])
    for layer in [0, 0, 1]:
        assert mirror.match(tokens) == 0
        step.write(layer, *mirror.dense(layer, sequence))
    assert mirror.match(tokens) == 3

    abandoned = mirror.append([sequence], [[4, 5]])
    abandoned.write(0, *mirror.new_rows(0, [sequence], [[4, 5]])[1:])
    mirror.free(sequence)
    with pytest.raises(ValueError, match="abandoned"):
        abandoned.commit()
    assert mirror.match([1, 2, 3, 4, 5]) == 3


def test_nothing_is_found_from_an_anonymous_token_on_until_it_is_dropped(make):
    mirror = MirroredCache(make, pages=4)
    sequence = mirror.computed([1, 2])
    mirror.cache.append([sequence], counts=[1]).commit()
    mirror.cache.append([sequence], [[3]]).commit()
    assert mirror.match([1, 2, 3]) == mirror.match([1, 2, 0, 3]) == 2
    mirror.truncate(sequence, 2)
    mirror.run([sequence], [[3]])
    assert mirror.match([1, 2, 3]) == 3


def test_more_copies_on_write_than_one_launch_lists(make):
    mirror = MirroredCache(make, pages=301)
    parent = mirror.computed(range(5))
    children = [mirror.fork(parent) for _ in range(300)]
    mirror.append(children, [[7]] * 300)
    for pool in mirror.cache.k_pages, mirror.cache.v_pages:
        assert torch.equal(pool[:, :, :5], pool[:, :1, :5].expand(-1, 301, -1, -1, -1))


def test_copies_of_slots_that_are_no_multiple_of_16_bytes(make):
    cache = tilewise.PagedKVCache(
        2, 1, 5, pages=2, value_dim=3, dtype=make.dtype, device=make.device
    )
    parent = cache.add()
    cache.append([parent], counts=[7]).commit()
    for pool in cache.k_pages, cache.v_pages:
        pool[:, 0], pool[:, 1] = make.normal(*pool[:, 0].shape), 0
    cache.append([cache.fork(parent)], counts=[1])
    for pool in cache.k_pages, cache.v_pages:
        assert torch.equal(pool[:, 1, :7], pool[:, 0, :7])
        assert not pool[:, 1, 7:].any()


def test_stats_count_what_is_used_shared_cached_and_wasted(make):
    mirror = MirroredCache(make, pages=8, page_size=4)
    mirror.free(mirror.computed([9]))
    parent = mirror.computed(range(6))
    mirror.fork(parent)
    mirror.run([mirror.fork(parent)], [[6]])
    assert mirror.cache.stats()._asdict() == {
        "sequences": 3,
        "pages": 8,
        "used_pages": 3,
        "cached_pages": 1,
        "free_pages": 4,
        "shared_pages": 2,
        "saved_pages": 3,
        "wasted_slots": 2 + 1,
    }


def _act_at_random(mirror, chance, sequences, history):
    """Changes only `sequences`, so that threads can share the mirror."""
    action = chance.choice(["add", "fork", "truncate", "free"] + 4 * ["append"])
    if not sequences or action == "add":
        sequences.append(mirror.add(chance.choice(history[-8:]), chance.choice("ab")))
        return
    sequence = chance.choice(sequences)
    if action == "free" or len(sequences) > 5:
        history.append(mirror.tokens[sequence])
        mirror.free(sequence)
        sequences.remove(sequence)
    elif action == "fork":
        sequences.append(mirror.fork(sequence))
    else:
        batch = chance.sample(sequences, chance.randint(1, len(sequences)))
        chunks = [chance.choices([0, 1], k=chance.choice([1, 1, 1, 2, 7])) for _ in batch]
        try:
            mirror.run(batch, chunks)
        except tilewise.PoolFullError:
            return
        if action == "truncate":
            mirror.truncate(batch[0], len(mirror.tokens[batch[0]]) - 1)


def _run_at_random(mirror, seed, operations):
    chance, sequences, history = random.Random(seed), [], [[]]
    for _ in range(operations):
        _act_at_random(mirror, chance, sequences, history)
        for sequence in sequences:
            mirror.assert_contents(sequence)
    for sequence in sequences:
        mirror.free(sequence)


@pytest.mark.parametrize("window", [None, 6])
def test_random_operations_equal_plain_lists(make, window):
    mirror = MirroredCache(make, pages=14, page_size=4, window=window)
    _run_at_random(mirror, seed=0, operations=200)
    stats = mirror.cache.stats()
    assert (stats.sequences, stats.cached_pages + stats.free_pages) == (0, 14)


def test_threads_share_a_cache():
    mirror = MirroredCache(Maker("cpu", torch.float64), pages=40, page_size=4)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: _run_at_random(mirror, seed, 60), range(4)))
    assert mirror.cache.stats().used_pages == 0


def test_the_example_shares_the_openings_page(capsys):
    run_script("examples/shared_prefix.py")
    shared, diverged = capsys.readouterr().out.split("After their own endings")
    assert shared.count("6 tokens in pages [0]") == 3
    assert "pages used: 1, saved: 2" in shared
    assert all(f"pages [0, {page}]" in diverged for page in (1, 2, 3))
    assert "pages used: 4, saved: 2" in diverged


def test_the_benchmark_times_each_operation_in_each_pool(capsys):
    run_script("bench/cache_operations.py", "--pages", 40_000, 50_000, "--rounds", 1)
    rows = {line[:26].strip(): line[26:].split() for line in capsys.readouterr().out.splitlines()}
    assert {"fork", "free", "refill with 256 decodes"} <= rows.keys()
    assert all(len(figures) == 2 for figures in rows.values())
