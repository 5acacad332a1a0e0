"""Finding rules by running both models.

`reading` learns from a model's tape what each weight does. `matching` walks the target and picks the source weights
that make its activations agree. `writing` turns that into rules, and `verification` proves them with whole passes.
"""

from ckpt_widgets.assist.port.verification import port_rules, verify_plan
from ckpt_widgets.verify.models import Models

__all__ = ["Models", "port_rules", "verify_plan"]
