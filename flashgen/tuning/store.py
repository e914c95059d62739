"""What a search reads and writes. `Cache` provides it, and so does a Dask worker's relay to the coordinator."""

from collections.abc import Mapping
from typing import Protocol

from flashgen.cache import CheckStore, Trial, Winner
from flashgen.compiler import Binary
from flashgen.gpus import Gpu
from flashgen.kernels import Variant
from flashgen.problem import Problem


class TrialStore(Protocol):
    def read(self) -> list[Trial]: ...

    def append(self, *trials: Trial) -> bool: ...


class SearchStore(CheckStore, Protocol):
    def build(self, source: str, target: str, name: str) -> Binary: ...

    def build_kernel(self, variant: Variant) -> Binary: ...

    def store_binary(self, binary: Binary, target: str, name: str, config: Mapping[str, object] | None) -> None: ...

    def store_with_kernel(self, winner: Winner, binary: Binary) -> None: ...

    def winners_for(self, problem: Problem, gpu: Gpu) -> list[Winner]: ...

    def trial_log(self, problem: Problem, gpu: Gpu, executor: str) -> TrialStore: ...
