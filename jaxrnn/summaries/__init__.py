"""What a model is made of and what it costs, found without allocating its weights."""

from jaxrnn.summaries.report import Memory, Summary
from jaxrnn.summaries.rows import Row

__all__ = ["Memory", "Row", "Summary"]
