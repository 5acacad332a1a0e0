"""The keys as a tree that folds equal blocks, and its layouts."""

from ckpt_widgets.analysis.tree.nodes import Branches, Node, Tree

__all__ = ["Branches", "Node", "Tree"]
