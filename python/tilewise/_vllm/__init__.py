"""The attention back end that vLLM knows as TILEWISE."""
