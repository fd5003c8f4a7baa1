"""Three users open with the same six tokens, share one page, and then diverge."""

import torch

import tilewise

HEADS, DIM, PAGE_SIZE = 2, 8, 6
OPENING = "Once upon a time there was"
ENDINGS = {"ann": "a dragon", "bob": "an old mill", "eve": "nothing"}


def show(cache: tilewise.PagedKVCache, users: dict[str, int], title: str) -> None:
    print(title)
    for name, sequence in users.items():
        print(f"  {name}: {cache.length(sequence)} tokens in pages {cache.block_table(sequence)}")
    stats = cache.stats()
    print(f"  pages used: {stats.used_pages}, saved: {stats.saved_pages}")


def compute(cache: tilewise.PagedKVCache, sequences: list[int], chunks: list[list[int]]) -> None:
    """Stands for a model of one layer, which makes q, k and v for each new token."""
    step = cache.append(sequences, chunks)
    q, k, v = torch.randn(3, len(step.positions), HEADS, DIM)
    step.attention(0, q, k, v)


def main() -> None:
    words = " ".join([OPENING, *ENDINGS.values()]).split()

    def tokenize(text: str) -> list[int]:
        return [words.index(word) for word in text.split()]

    cache = tilewise.PagedKVCache(1, HEADS, DIM, pages=8, page_size=PAGE_SIZE)
    opening, users = tokenize(OPENING), {}
    for name in ENDINGS:
        users[name] = cache.add(opening)
        found = cache.length(users[name])
        print(f"{name} finds {found} of {len(opening)} tokens in the cache")
        compute(cache, [users[name]], [opening[found:]])
    show(cache, users, f'After "{OPENING}":')

    compute(cache, list(users.values()), [tokenize(ending) for ending in ENDINGS.values()])
    show(cache, users, "After their own endings:")


if __name__ == "__main__":
    main()
