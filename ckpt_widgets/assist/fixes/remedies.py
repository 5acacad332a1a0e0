"""Until the editor has moved."""

from ckpt_widgets.assist.fixes import pair_fixes, row_fixes

pair_remedies, row_remedies = pair_fixes, row_fixes
