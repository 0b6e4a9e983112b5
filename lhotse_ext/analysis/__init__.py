"""Whether a dataset is ready to train on.

``inputs`` opens it, and ``cuts`` or ``pt_items`` turn it into ``clips``, so that one set of ``sections`` serves
every input. They raise the ``checks`` in a ``ledger``, and ``api`` gathers a ``report``, which ``outline`` puts
into words for ``terminal`` and ``page``.
"""

from lhotse_ext.analysis.api import analyze
from lhotse_ext.analysis.findings import Finding
from lhotse_ext.analysis.report import Report

__all__ = ["Finding", "Report", "analyze"]
