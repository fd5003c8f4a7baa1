"""Translates flash-attn's options, and refuses those that have no translation."""

from tilewise._call import Window


def window_of(window_size: tuple[int, int]) -> Window | None:
    try:
        left, right = window_size
        window = (None if left < 0 else left, None if right < 0 else right)
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size is {window_size!r}; it must be a pair of integers, -1 for unbounded"
        ) from None
    return None if window[0] is None and window[1] is None else window


def cap_of(softcap: float) -> float | None:
    return None if not softcap or softcap < 0 else softcap


def refuse_dropout_mask(flag: str, dropout_p: float) -> None:
    if dropout_p:
        raise NotImplementedError(
            f"{flag} with a dropout_p of {dropout_p} asks for the dropout mask, which "
            "tilewise never forms; tilewise.attention(..., return_lse=True) gives the LSE"
        )


def refuse_paged_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise NotImplementedError(
            f"dropout_p is {dropout_p}, but attention through a block_table has no dropout"
        )
