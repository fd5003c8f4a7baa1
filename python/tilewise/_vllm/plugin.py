"""What vLLM runs through our entry point: in each of its processes, whatever back end is chosen.

So this only makes the name known, and the back end is imported when it is asked for.
"""

import logging
from typing import Any

NAME = "TILEWISE"
_CLASS_PATH = "tilewise._vllm.backend.TilewiseBackend"
_OLDEST_RELEASE = (0, 35)


def register() -> None:
    # vLLM does not start if a plugin raises, and its interfaces change from release to release.
    try:
        import vllm

        if vllm.__version_tuple__[:2] >= _OLDEST_RELEASE:
            _enum_member()
    except Exception as error:
        logging.getLogger("tilewise").warning(
            "the attention back end %s is not available in this release of vLLM: %r", NAME, error
        )


def _enum_member() -> Any:
    """Our member of vLLM's list of back ends, which the first call in a process adds."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__:
        if current_platform.is_cpu():
            _make_selectable_on(type(current_platform))
        member = AttentionBackendEnum.register(NAME, _CLASS_PATH)
        # A spawned process unpickles its configuration before it loads any plugin.
        member.__reduce_ex__ = lambda protocol: (_enum_member, ())
    return AttentionBackendEnum[NAME]


def _make_selectable_on(platform: Any) -> None:
    """The CPU platform takes its own back end whichever is named, and checks no configuration."""
    choose_as_usual = platform.get_attn_backend_cls

    def choose(selected_backend: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(selected_backend, "name", None) != NAME:
            return choose_as_usual(selected_backend, *arguments, **keywords)
        return _checked_class_path(selected_backend, *arguments, **keywords)

    platform.get_attn_backend_cls = staticmethod(choose)


def _checked_class_path(member: Any, attn_selector_config: Any, num_heads: object = None) -> str:
    reasons = member.get_class().validate_configuration(
        device_capability=None, **attn_selector_config._asdict()
    )
    if reasons:
        raise ValueError(
            f"the attention back end {NAME} cannot run this configuration: {'; '.join(reasons)}"
        )
    return _CLASS_PATH
