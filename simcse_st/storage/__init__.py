"""File storage. Every write to a user-specified output path goes through `ManagedOutput`."""

from simcse_st.storage.files import (
    fsync_file,
    hash_file,
    lock_directory,
    read_json,
    read_record,
    replace_atomically,
    write_json,
)
from simcse_st.storage.outputs import ManagedOutput, recover_output

__all__ = [
    "ManagedOutput",
    "fsync_file",
    "hash_file",
    "lock_directory",
    "read_json",
    "read_record",
    "recover_output",
    "replace_atomically",
    "write_json",
]
