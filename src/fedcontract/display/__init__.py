"""Pictures of computations, data and runs. In a notebook, most objects also display themselves."""

from fedcontract.display import views
from fedcontract.display.diagram import to_svg
from fedcontract.display.plots import plot_labels_by_client, plot_learning_curves

__all__ = ["plot_labels_by_client", "plot_learning_curves", "to_svg"]

views.attach()
