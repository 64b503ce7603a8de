"""Tools that show why a network forgets or blows up. They work on any model, and respect masks."""

from jaxrnn.analysis.flow import GradientFlow, gradient_flow
from jaxrnn.analysis.lyapunov import lyapunov_spectrum
from jaxrnn.analysis.plots import plot_gates, plot_gradient_flow, plot_lyapunov_spectrum
from jaxrnn.analysis.tracing import LayerTrace, Trace, trace

__all__ = [
    "GradientFlow",
    "LayerTrace",
    "Trace",
    "gradient_flow",
    "lyapunov_spectrum",
    "plot_gates",
    "plot_gradient_flow",
    "plot_lyapunov_spectrum",
    "trace",
]
