"""Duration-bounded batches of Lhotse cuts that resume exactly, on any number of ranks.

Every rank works out the same plan of the epoch from the cuts' lengths, and builds only its own share of it. A saved
state is a position in that plan.

``sources`` knows the lengths and builds cuts, and ``planning`` turns lengths into batches and steps. ``cursor`` walks
through the plan, ``sampler`` gives that Lhotse's interface, and ``loader`` moves it as the loop receives batches.
``fitting`` finds the limit that fits the memory.
"""

from lhotse_samplers.fitting.search import fit_to_memory
from lhotse_samplers.loader import ResumableDataLoader
from lhotse_samplers.sampler import CutPairsSampler, SingleCutSampler
from lhotse_samplers.sources.mixture import Mixture

__all__ = ["CutPairsSampler", "Mixture", "ResumableDataLoader", "SingleCutSampler", "fit_to_memory"]
