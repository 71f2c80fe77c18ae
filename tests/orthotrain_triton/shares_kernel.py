"""Lists the queries of each task of Hopper's backward kernel for attention, in one head."""

import triton
import triton.language as tl

from orthotrain_triton.flash.sight import Sight
from orthotrain_triton.hopper.attention.dq import queries_of


@triton.jit(do_not_specialize=["queries", "keys", "lead", "window"])
def list_tasks(tasks, queries, keys, lead, window, table):
    task = tl.program_id(0)
    fields = queries_of(128 * task, 0, Sight(queries, keys, lead, window, table))
    for i in tl.static_range(4):
        tl.store(tasks + 4 * task + i, fields[i])
