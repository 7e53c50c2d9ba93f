"""Hand an encoder's embeddings to vLLM. docs/vllm.md has the route."""

from focus_runtime.serving.inputs import chat_request, content_part, multi_modal_data, offline_input

__all__ = ["chat_request", "content_part", "multi_modal_data", "offline_input"]
