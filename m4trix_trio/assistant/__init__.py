"""A ready tool-calling assistant, and the models that it can use. It is built from the public names alone."""

from .anthropic import AnthropicModel
from .conversation import ModelTurn, UserTurn, conversation
from .events import Answer, Prompt, Token, ToolCall, ToolCalls, ToolReply, ToolsDone
from .model import Model, ModelError, ModelRequest, ModelResponse
from .network import assistant_network
from .openai import OpenAIModel
from .scripted import ScriptedModel, ScriptError

__all__ = [
    "Answer",
    "AnthropicModel",
    "Model",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "ModelTurn",
    "OpenAIModel",
    "Prompt",
    "ScriptError",
    "ScriptedModel",
    "Token",
    "ToolCall",
    "ToolCalls",
    "ToolReply",
    "ToolsDone",
    "UserTurn",
    "assistant_network",
    "conversation",
]
