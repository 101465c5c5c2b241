"""The limits on one template. docs/templates.md lists them."""

_MIB = 1024 * 1024
SOURCE_BYTES = 1 * _MIB
SOURCE_TOKENS = 500_000  # So that compiling fits in the limits on memory and on time in all.
OUTPUT_BYTES = 16 * _MIB  # Also bounds what `file` reads.
MEMORY_BYTES = 512 * _MIB
CPU_SECONDS = 5  # Processor time, so that a busy host does not fail a good template. Compiling does not count.
WALL_SECONDS = 60
ROUNDS = 32  # How deep a template may build queries from the answers to other queries.
VALIDATE_SECONDS = 30


def mebibytes(size: int) -> str:
    return f"{size // _MIB} MiB"
