"""Tools that show why a network forgets or blows up. They work on any model, and respect masks."""

from jaxrnn.analysis.equilibria import FixedPoints, fixed_points
from jaxrnn.analysis.flow import GradientFlow, gradient_flow
from jaxrnn.analysis.lyapunov import lyapunov_spectrum
from jaxrnn.analysis.plots import (
    plot_fixed_points,
    plot_gates,
    plot_gradient_flow,
    plot_lyapunov_spectrum,
)
from jaxrnn.analysis.tracing import LayerTrace, Trace, trace

__all__ = [
    "FixedPoints",
    "GradientFlow",
    "LayerTrace",
    "Trace",
    "fixed_points",
    "gradient_flow",
    "lyapunov_spectrum",
    "plot_fixed_points",
    "plot_gates",
    "plot_gradient_flow",
    "plot_lyapunov_spectrum",
    "trace",
]
