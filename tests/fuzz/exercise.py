"""All that a user can do with a file's index and values. Whatever the bytes, only `CheckpointError` may come of it."""

from contextlib import suppress

import ckpt_widgets as cw
from ckpt_widgets.core.values import iter_blocks, read_array
from ckpt_widgets.model.quantization.plain import readable

_LARGEST_READ = 2**22  # a broadcast or a sparse tensor may rightly be far larger than its file


def exercise(path) -> int:
    """Gives the number of tensors that were read."""
    try:
        checkpoint = cw.Checkpoint(path)
    except cw.CheckpointError as error:
        assert str(path.parent) in str(error), f"the error does not name the file: {error}"
        return 0
    repr(checkpoint.meta)
    count = 0
    for group in list(checkpoint.groups.values())[:4]:
        assert list(group.frame.index) == list(group)
        assert all(isinstance(problem, str) for problem in group.problems)
        decoded = [readable(key, group.records, group.quantized) for key in list(group.quantized)[:20]]
        for record in list(group.records.values())[:20] + decoded:
            if record.nbytes <= _LARGEST_READ:
                with suppress(cw.CheckpointError):
                    values = read_array(record)
                    assert (values.shape, values.nbytes) == (record.shape, record.nbytes)
                    assert b"".join(block.tobytes() for block in iter_blocks(record)) == values.tobytes()
                    count += 1
    return count
