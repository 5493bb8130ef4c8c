"""Graph to Program, as a pure function. `plan/` decides what to claim, and `pipeline.py` lists the passes."""

from pydelegate.compiler.plan.partition import compile_nodes, compile_part, plan_graph

__all__ = ["compile_nodes", "compile_part", "plan_graph"]
