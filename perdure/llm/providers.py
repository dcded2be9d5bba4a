"""The model providers, and how a model is named."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ModelProvider:
    name: str
    protocol: Literal["chat", "messages"]
    base_url: str | None
    """None if the credential must give one."""
    key_variable: str | None
    """The environment variable that usually holds its key; None if it may need no key."""
    price_list: str | None = None


PROVIDERS = {
    provider.name: provider
    for provider in (
        ModelProvider("openai", "chat", "https://api.openai.com/v1", "OPENAI_API_KEY", "openai"),
        ModelProvider("anthropic", "messages", "https://api.anthropic.com", "ANTHROPIC_API_KEY", "anthropic"),
        ModelProvider("groq", "chat", "https://api.groq.com/openai/v1", "GROQ_API_KEY", "groq"),
        ModelProvider("openrouter", "chat", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", "openrouter"),
        ModelProvider("llama", "chat", "https://api.llama.com/compat/v1", "LLAMA_API_KEY", "meta"),
        ModelProvider("ollama", "chat", None, None),
        ModelProvider("compatible", "chat", None, None),
    )
}


def provider_of(model: str) -> ModelProvider | None:
    """The provider of a `provider/name`, or None if the text is not one."""
    provider, _, name = model.partition("/")
    return PROVIDERS.get(provider) if name and name.isprintable() and len(name) <= 200 else None
