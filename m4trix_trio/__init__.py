"""The m4trix agent network, on Trio."""

from typing import TYPE_CHECKING

from . import stores, transports
from .agents.agent import Agent
from .agents.context import Context
from .agents.decorator import agent
from .agents.factory import AgentFactory
from .agents.question import Question
from .agents.steps import RetryOptions
from .agents.tools.context import ToolContext
from .agents.tools.tool import Tool, tool
from .agents.tools.toolbox import Toolbox, ToolResult
from .core.envelope import Envelope, Meta, StoredEvent
from .core.errors import (
    AgentDefinitionError,
    AgentFailedError,
    AgentParamsError,
    ArgumentError,
    AuthError,
    ChannelError,
    ConcurrencyDeadlockError,
    ContextBusyError,
    ContextExpiredError,
    ContextFoldDefinitionError,
    CrashLoopError,
    DivergedError,
    DuplicateRunError,
    EmitValidationError,
    EventDefinitionError,
    EventValidationError,
    FencedError,
    FoldCompactionError,
    FoldDecodeError,
    FoldReadError,
    InvocationError,
    Issue,
    M4trixError,
    MissingExtraError,
    NetworkFrozenError,
    NetworkWiringError,
    NoResultError,
    PlaneClosedError,
    PublicError,
    QuestionClosedError,
    ReaderBusyError,
    ReplyTimeoutError,
    ReservedEventNameError,
    ResourceError,
    RunAbandonedError,
    RunCancelledError,
    RunEndedError,
    RunFailedError,
    RunHandedOverError,
    RunLimitExceededError,
    RunTimeoutError,
    RunUnavailableError,
    SessionClosedError,
    SessionExistsError,
    StepError,
    StoreError,
    StoreFormatError,
    StoreTimeoutError,
    SubscriberOverflowError,
    ToolCallError,
    ToolDefinitionError,
    ToolError,
    ToolExecutionError,
    ToolInputError,
    ToolOutputError,
    ToolTimeoutError,
    TooManyRunsError,
    TransportError,
    UnknownQuestionError,
    UnknownRunError,
    UnknownSessionError,
    WiringIssue,
)
from .core.events import event, event_name
from .core.files import File
from .core.hosting import explain_asyncio_error
from .core.lazy import lazy_names
from .core.lifecycle import AgentError, AgentRestarted, ErrorInfo, RunCancelled, RunCompleted, RunFailed
from .core.limits import LimitOptions, Limits
from .core.outcome import Outcome
from .core.principal import Principal
from .core.schema import Schema
from .core.secret import Secret
from .core.usage import ModelUsage, Usage
from .extras import needs_extra
from .folds import strategies
from .folds.cache import FoldCacheOptions
from .folds.checkpoints import is_fold_checkpoint
from .folds.compaction import Compaction
from .folds.fold import ContextFold, Fold
from .folds.segments import Segment, SegmentedFold, SegmentedState
from .folds.views import ContextView, ViewResult
from .observe.metrics import Metric
from .observe.tracer import TracedInvocation, TracedModelCall, TracedRun, TracedToolCall, Tracer
from .runtime.handles.run import EventStream, Run
from .runtime.network import AgentNetwork, PlaneOptions
from .runtime.options import RunOptions
from .runtime.plane import Plane, PlaneStatistics, Session
from .runtime.questions import Inbox, QuestionInfo, QuestionPage
from .runtime.run.readers import EventReader
from .stores import EventPage, History, RunInfo
from .wiring import proxy
from .wiring.check import WiringReport
from .wiring.setup import Binding, Channel, NetworkSetup

if TYPE_CHECKING:
    from .agents.aggregator import EventAggregator
    from .agents.joins import gather, join
    from .agents.tools.mcp import mcp_tools
    from .runtime.bridge import Bridge
    from .runtime.handles.channel_history import HistoryPage
    from .runtime.handles.context_feed import ContextFeed
    from .runtime.handles.feed import Feed, WireEvent
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        EventAggregator=".agents.aggregator",
        gather=".agents.joins",
        join=".agents.joins",
        mcp_tools=".agents.tools.mcp",
        Bridge=".runtime.bridge",
        HistoryPage=".runtime.handles.channel_history",
        ContextFeed=".runtime.handles.context_feed",
        Feed=".runtime.handles.feed",
        WireEvent=".runtime.handles.feed",
    )

__all__ = [
    "Agent",
    "AgentDefinitionError",
    "AgentError",
    "AgentFactory",
    "AgentFailedError",
    "AgentNetwork",
    "AgentParamsError",
    "AgentRestarted",
    "ArgumentError",
    "AuthError",
    "Binding",
    "Bridge",
    "Channel",
    "ChannelError",
    "Compaction",
    "ConcurrencyDeadlockError",
    "Context",
    "ContextBusyError",
    "ContextExpiredError",
    "ContextFeed",
    "ContextFold",
    "ContextFoldDefinitionError",
    "ContextView",
    "CrashLoopError",
    "DivergedError",
    "DuplicateRunError",
    "EmitValidationError",
    "Envelope",
    "ErrorInfo",
    "EventAggregator",
    "EventDefinitionError",
    "EventPage",
    "EventReader",
    "EventStream",
    "EventValidationError",
    "Feed",
    "FencedError",
    "File",
    "Fold",
    "FoldCacheOptions",
    "FoldCompactionError",
    "FoldDecodeError",
    "FoldReadError",
    "History",
    "HistoryPage",
    "Inbox",
    "InvocationError",
    "Issue",
    "LimitOptions",
    "Limits",
    "M4trixError",
    "Meta",
    "Metric",
    "MissingExtraError",
    "ModelUsage",
    "NetworkFrozenError",
    "NetworkSetup",
    "NetworkWiringError",
    "NoResultError",
    "Outcome",
    "Plane",
    "PlaneClosedError",
    "PlaneOptions",
    "PlaneStatistics",
    "Principal",
    "PublicError",
    "Question",
    "QuestionClosedError",
    "QuestionInfo",
    "QuestionPage",
    "ReaderBusyError",
    "ReplyTimeoutError",
    "ReservedEventNameError",
    "ResourceError",
    "RetryOptions",
    "Run",
    "RunAbandonedError",
    "RunCancelled",
    "RunCancelledError",
    "RunCompleted",
    "RunEndedError",
    "RunFailed",
    "RunFailedError",
    "RunHandedOverError",
    "RunInfo",
    "RunLimitExceededError",
    "RunOptions",
    "RunTimeoutError",
    "RunUnavailableError",
    "Schema",
    "Secret",
    "Segment",
    "SegmentedFold",
    "SegmentedState",
    "Session",
    "SessionClosedError",
    "SessionExistsError",
    "StepError",
    "StoreError",
    "StoreFormatError",
    "StoreTimeoutError",
    "StoredEvent",
    "SubscriberOverflowError",
    "TooManyRunsError",
    "Tool",
    "ToolCallError",
    "ToolContext",
    "ToolDefinitionError",
    "ToolError",
    "ToolExecutionError",
    "ToolInputError",
    "ToolOutputError",
    "ToolResult",
    "ToolTimeoutError",
    "Toolbox",
    "TracedInvocation",
    "TracedModelCall",
    "TracedRun",
    "TracedToolCall",
    "Tracer",
    "TransportError",
    "UnknownQuestionError",
    "UnknownRunError",
    "UnknownSessionError",
    "Usage",
    "ViewResult",
    "WireEvent",
    "WiringIssue",
    "WiringReport",
    "agent",
    "event",
    "event_name",
    "explain_asyncio_error",
    "gather",
    "is_fold_checkpoint",
    "join",
    "mcp_tools",
    "needs_extra",
    "proxy",
    "stores",
    "strategies",
    "tool",
    "transports",
]
