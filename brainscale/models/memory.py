"""What a sample takes of a device's memory at a step's peak.

The coefficients are fitted to CPU workers' peak resident memory, and `benchmarks/sizing.py` checks them.
"""

from dataclasses import dataclass, replace

# Bytes for each value of the signal, each edge, and each cell of a tangent matrix.
SIGNAL_BYTES, EDGE_BYTES, TANGENT_BYTES = 32, 60, 24
# For each unit and channel outside the layers, and for each cell and channel of an FST-Mamba block.
UNIT_BYTES, CELL_BYTES = 100, 45
# For each value of a Mamba layer's tokens. The GPU back ends keep a block's inner activations, which the
# CPU's computes again. The GPU's figure is counted, not measured.
TOKEN_BYTES = {"cpu": 16, "cuda": 80}


@dataclass(frozen=True)
class SampleMemory:
    """In bytes. Over a micro-batch, `kept` stops growing at `most_kept`, past which it is computed again."""

    always: int
    kept: int = 0
    most_kept: int = 0
    shared: int = 0  # by all samples of a micro-batch

    def plus(self, always: int, shared: int = 0) -> "SampleMemory":
        return replace(self, always=self.always + always, shared=self.shared + shared)

    def of(self, samples: int) -> int:
        return self.shared + samples * self.always + min(samples * self.kept, self.most_kept)
