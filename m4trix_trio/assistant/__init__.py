"""Models in any agent, and a ready tool-calling assistant. It is built from the public names alone."""

from .anthropic import AnthropicModel
from .conversation import ModelTurn, UserTurn, conversation
from .events import Answer, ModelEvents, Prompt, Reasoning, Token, ToolCall, ToolCalls, ToolReply, ToolsDone
from .loop import generate
from .model import Model, ModelError, ModelRequest, ModelResponse, OutputTool, RefusalError
from .network import assistant_network
from .openai import OpenAIModel
from .prices import Price
from .providers import ProviderModel
from .scripted import ScriptedModel, ScriptError

__all__ = [
    "Answer",
    "AnthropicModel",
    "Model",
    "ModelError",
    "ModelEvents",
    "ModelRequest",
    "ModelResponse",
    "ModelTurn",
    "OpenAIModel",
    "OutputTool",
    "Price",
    "Prompt",
    "ProviderModel",
    "Reasoning",
    "RefusalError",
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
    "generate",
]
