"""The code that TFLite calls. It reads the graph, claims nodes, and owns the loaded programs."""

from pydelegate.delegate.state import DelegateState, state_of

__all__ = ["DelegateState", "state_of"]
