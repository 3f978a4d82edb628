"""Where computation runs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """A device, a CPU thread limit, and optionally the address of a Dask scheduler."""

    device: str = "auto"
    thread_count: int | None = None
    scheduler: str | None = None

    def restrict_to_cpu(self) -> ExecutionConfig:
        """Return the config for values that this process has computed, or for a few rows."""
        return ExecutionConfig(device="cpu", thread_count=self.thread_count)
